"""Products of FP4 weights in 8 bits: inputs and weights are both rounded to FP8 (E4M3).

`reference` specifies the rounding, and `inputs` rounds the inputs on a GPU. The weights keep their
one FP4 copy: `fp4/mid_tokens.cu` rounds them as it multiplies, or `many_tokens` does beforehand.
"""
