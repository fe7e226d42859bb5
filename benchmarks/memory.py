"""GPU memory of a full-size model, loaded from disk. SenseNova-Loop in BF16 by default.

    python -m benchmarks.memory [--nvfp4 | --experts]

Writes up to 19 GB of random weights to the temporary folder first.
"""

import argparse
import json
import tempfile
from itertools import groupby
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from benchmarks.configs import NVFP4, OUR_FLAGS, QWEN3_MOE, SENSENOVA
from benchmarks.timing import describe_machine
from tests.support import quantize
from tests.support import sensenova_checkpoint as layout
from tests.support.configs import load_model

Shapes = dict[str, tuple[int, ...]]
NVFP4_RULES = {"visual|in_proj_[ab]": None, "_proj": quantize.nvfp4("modelopt", 0.002)}


def qwen3_moe_shapes() -> Shapes:
    """transformers stacks the experts that checkpoints keep apart."""
    with torch.device("meta"):
        model = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig.from_dict(QWEN3_MOE))
    shapes = {}
    for name, tensor in model.state_dict().items():
        if not name.endswith((".experts.gate_up_proj", ".experts.down_proj")):
            shapes[name] = tuple(tensor.shape)
        elif name.endswith("down_proj"):
            experts, hidden, width = tensor.shape
            for expert in (f"{name.removesuffix('down_proj')}{e}" for e in range(experts)):
                shapes |= {
                    f"{expert}.{part}_proj.weight": (width, hidden) for part in ("gate", "up")
                }
                shapes[f"{expert}.down_proj.weight"] = (hidden, width)
    return shapes


def write_tensors(folder: Path, shapes: Shapes, rules: dict) -> int:
    """Returns their bytes."""
    weight_map, total = {}, 0
    for number, (_, names) in enumerate(groupby(shapes, key=lambda name: name.split(".")[:4])):
        tensors = {}
        for name in names:
            is_fp32 = any(part in name for part in layout.FP32_TENSORS)
            dtype = torch.float32 if is_fp32 else torch.bfloat16
            tensors[name] = torch.randn(shapes[name], dtype=dtype, device="cuda")
        tensors, _ = quantize.quantize_tensors(tensors, rules)
        save_file(tensors, folder / f"model-{number}.safetensors")
        weight_map |= dict.fromkeys(tensors, f"model-{number}.safetensors")
        total += sum(tensor.nbytes for tensor in tensors.values())
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return total


def write_checkpoint(folder: Path, nvfp4: bool, experts: bool) -> int:
    config = QWEN3_MOE if experts else SENSENOVA | (NVFP4 if nvfp4 else {})
    (folder / "config.json").write_text(json.dumps(config))
    layout.write_processor(SENSENOVA["vision_config"], folder)
    if experts:
        return write_tensors(folder, qwen3_moe_shapes(), {"experts": quantize.mxfp4})
    shapes = layout.language_model(SENSENOVA) | layout.vision_tower(SENSENOVA["vision_config"])
    return write_tensors(folder, shapes, NVFP4_RULES if nvfp4 else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    models = parser.add_mutually_exclusive_group()
    models.add_argument("--nvfp4", action="store_true")
    models.add_argument("--experts", action="store_true", help="Qwen3-30B-A3B's sizes in MXFP4")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        stored = write_checkpoint(Path(folder), args.nvfp4, args.experts)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        model = load_model(folder, **OUR_FLAGS["experts"] if args.experts else {})
        loaded, peak = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
    print(f"{describe_machine()}; {type(model).__name__}")
    print("| | GiB | Against the stored tensors |\n|---|---|---|")
    for label, size in {"Stored": stored, "Loaded": loaded, "Peak of loading": peak}.items():
        print(f"| {label} | {size / 2**30:.2f} | {size / stored - 1:+.1%} |")


if __name__ == "__main__":
    main()
