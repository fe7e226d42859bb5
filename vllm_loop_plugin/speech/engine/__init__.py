"""What vLLM's engine needs to run the Talker: its config, worker and model state.

Each step generates a *frame*: 80 ms of audio, as one code from each of 16 codebooks. The backbone
gives the first code, which vLLM treats as the step's token, and the code predictor gives the rest.
"""
