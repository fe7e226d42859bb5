"""`loop_fp4`: NVFP4 and MXFP4 checkpoints, for linear layers and MoE experts."""
