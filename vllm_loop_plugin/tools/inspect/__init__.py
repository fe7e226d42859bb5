"""`vllm-loop inspect`: runs vLLM's own start on the meta device, from tensor headers alone."""
