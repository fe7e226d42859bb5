"""Checkpoints as fine-tunes, merges and broken downloads leave them."""

import torch

from tests.support import families, nunchaku, oracle
from tests.support import quantize as q
from vllm_loop_plugin.quantization.svdquant.format import Scheme

PLAN = {"start": 0, "end": 1, "eval_count": 2}
# Each way for a model to be ours, and the flags that it needs.
FLAGS = {
    "looped": {"hf_overrides": {"loop_settings": PLAN}},
    "minicpm3": {},
    "loop_fp4": {"quantization": "loop_fp4"},
    "nunchaku": {},
}


def write(kind, folder, family="llama", **config):
    """Only the MLPs are quantized, so that attention has a dense fused layer."""
    layers = {} if family in families.IMAGE_REQUESTS else {"num_hidden_layers": 2}
    families.write_model("minicpm3" if kind == "minicpm3" else family, folder, **layers, **config)
    mlp = r"layers\.\d+\.mlp\..*_proj"
    if kind == "loop_fp4":
        ignore = ["lm_head", "*attn*", "*.mlp.gate", "*vis*"]
        q.quantize_folder(folder, {mlp: q.nvfp4("modelopt")}, q.modelopt_config(ignore=ignore))
    elif kind == "nunchaku":
        stored = {"rank": 16, "ignore": ("model.layers.0.self_attn", "model.layers.1.self_attn")}
        nunchaku.quantize_folder(folder, {mlp: nunchaku.quantizer(Scheme.INT4)}, stored)
    return oracle.read_tensors(folder)


def store(tensors, folder, file_format):
    q.replace_tensors(folder, tensors)
    if file_format == "bin":
        (folder / "model.safetensors").unlink()
        torch.save(tensors, folder / "pytorch_model.bin")
