"""4-bit formats: their tensors on disk, vLLM's configs for it, and the methods that run it."""

# The names that select the methods.
LOOP_FP4 = "loop_fp4"
NUNCHAKU = "nunchaku"
