"""`vllm-loop inspect`: a checkpoint judged by its config and tensor headers, without vLLM."""
