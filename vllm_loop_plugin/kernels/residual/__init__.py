"""The addition to the residual stream, with the RMSNorms before and after it, as one kernel."""
