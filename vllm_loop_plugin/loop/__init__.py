"""Looped models. A stored layer has weights; a visit is one run of it, and has its own cache."""

# In `architectures`, this name asks for `loop_settings` to be honoured, whatever the model type.
LOOPED = "LoopedForCausalLM"
