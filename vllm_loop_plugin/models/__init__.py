"""The models. `selection` and `engine_config` run when vLLM reads its arguments."""
