"""`vllm-loop sweep`: scores a text under every plan that repeats one range of layers."""
