from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
HAS_GPU = torch.cuda.device_count() > 0
DEVICE = "cuda" if HAS_GPU else "cpu"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
