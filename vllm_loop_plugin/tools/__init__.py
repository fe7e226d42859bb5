"""The work behind each `vllm-loop` command."""
