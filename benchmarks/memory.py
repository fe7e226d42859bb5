"""GPU memory of the full-size SenseNova-Loop, loaded from disk.

    python -m benchmarks.memory [--nvfp4]

Writes up to 19 GB of random weights to the temporary folder first.
"""

import argparse
import json
import tempfile
from itertools import groupby
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.configs import NVFP4, SENSENOVA
from benchmarks.timing import describe_machine
from tests.support import quantize
from tests.support import sensenova_checkpoint as layout
from tests.support.configs import load_model

NVFP4_RULES = {"visual|in_proj_[ab]": None, "_proj": quantize.nvfp4("modelopt", 0.002)}


def write_checkpoint(folder: Path, nvfp4: bool) -> int:
    """Returns the bytes of its tensors."""
    shapes = layout.language_model(SENSENOVA) | layout.vision_tower(SENSENOVA["vision_config"])
    weight_map, total = {}, 0
    for number, (_, names) in enumerate(groupby(shapes, key=lambda name: name.split(".")[:4])):
        tensors = {}
        for name in names:
            is_fp32 = any(part in name for part in layout.FP32_TENSORS)
            dtype = torch.float32 if is_fp32 else torch.bfloat16
            tensors[name] = torch.randn(shapes[name], dtype=dtype, device="cuda")
        if nvfp4:
            tensors, _ = quantize.quantize_tensors(tensors, NVFP4_RULES)
        save_file(tensors, folder / f"model-{number}.safetensors")
        weight_map |= dict.fromkeys(tensors, f"model-{number}.safetensors")
        total += sum(tensor.nbytes for tensor in tensors.values())
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(SENSENOVA | (NVFP4 if nvfp4 else {})))
    layout.write_processor(SENSENOVA["vision_config"], folder)
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nvfp4", action="store_true")
    nvfp4 = parser.parse_args().nvfp4
    with tempfile.TemporaryDirectory() as folder:
        stored = write_checkpoint(Path(folder), nvfp4)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        model = load_model(folder)
        loaded, peak = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
    print(f"{describe_machine()}; {len(model.language_model.model.layers)} visits")
    print("| | GiB | Against the stored tensors |\n|---|---|---|")
    for label, size in {"Stored": stored, "Loaded": loaded, "Peak of loading": peak}.items():
        print(f"| {label} | {size / 2**30:.2f} | {size / stored - 1:+.1%} |")


if __name__ == "__main__":
    main()
