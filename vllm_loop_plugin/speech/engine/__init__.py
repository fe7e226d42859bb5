"""What vLLM's engine needs to run the Talker: its config, worker and model state."""
