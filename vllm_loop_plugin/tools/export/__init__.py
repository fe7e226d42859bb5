"""`vllm-loop export`: a model with its plan, as a folder to share."""
