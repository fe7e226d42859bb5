"""`quant_method: "nunchaku"`: SVDQuant and AWQ in Nunchaku's layouts.

`format` is the config, and `tensors` reads and writes the `layouts`; these import no vLLM.
`config`, `linear`, `loading` and `fusing` serve them.
"""
