"""`loop_fp4`: NVFP4 and MXFP4 checkpoints, for linear layers and MoE experts."""

GPT_OSS, UPSTREAM_GPT_OSS = "Fp4GptOssForCausalLM", "GptOssForCausalLM"
