"""What every feature builds on: vLLM's versions and registries, patches, and settings."""
