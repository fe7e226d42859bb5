"""All of a Gated DeltaNet layer between `in_proj_qkvz` and `out_proj`, for decode steps."""
