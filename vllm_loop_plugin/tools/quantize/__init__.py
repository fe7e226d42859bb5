"""`vllm-loop quantize`: calibrates a model in transformers, and writes it in 4 bits."""
