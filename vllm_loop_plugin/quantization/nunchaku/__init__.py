"""`quant_method: "nunchaku"`: SVDQuant and AWQ in Nunchaku's layouts.

`format` is the config and `tensors` the layouts; neither imports vLLM. `config`, `linear`,
`loading` and `fusing` serve them.
"""
