"""Runs `vllm-loop quantize`, and gives the dense twins of its result and of plain rounding."""

import copy
import re
from unittest.mock import patch

import torch
from typer.testing import CliRunner

from tests.support import families, oracle
from tests.support import quantize as q
from vllm_loop_plugin.cli import app
from vllm_loop_plugin.kernels.w4.svdquant.reference import dequantize
from vllm_loop_plugin.quantization.svdquant.format import NunchakuFormat
from vllm_loop_plugin.quantization.svdquant.tensors import unpack

FORMATS = ("svdquant-int4", "svdquant-nvfp4", "awq")  # those in Nunchaku's layouts
ALL_FORMATS = (*FORMATS, "nvfp4")
# A token a byte, for the small models.
TEXT = " ".join(f"Line {n}: {n * n:x} quick brown foxes jump over {n % 7} dogs." for n in range(20))


def invoke(*args):
    return CliRunner().invoke(app, ["quantize", *map(str, args)], catch_exceptions=False)


def write_text(folder):
    (folder / "calibration.txt").write_text(TEXT)
    return folder / "calibration.txt"


def quantize(model, out, *args):
    """Returns what the command printed."""
    result = invoke(model, out, "--calibration", write_text(out.parent), *args)
    assert result.exit_code == 0, result.output
    return result.stdout


def printed(summary, label):
    return float(re.search(rf"{label}: +([\d.,]+)", summary)[1].replace(",", ""))


def stored_weights(original, folder):
    """Each quantized module's `Weight`."""
    stored = oracle.read_tensors(folder)
    target = NunchakuFormat.parse(q.read_config(folder)["quantization_config"])
    weights = {}
    for module in (name.removesuffix(".qweight") for name in stored if name.endswith(".qweight")):
        own = {n.rpartition(".")[2]: t for n, t in stored.items() if n.startswith(f"{module}.")}
        shape = original[f"{module}.weight"].shape
        weights[module] = unpack(own, target.scheme(module), *shape, target.rank)
    return weights


def _is_nvfp4(folder):
    return q.read_config(folder)["quantization_config"]["quant_method"] == "compressed-tensors"


def _from_nvfp4(stored, name):
    """By the format's definition, with no code of the plugin's or of compressed-tensors'."""
    pairs = stored[f"{name}_packed"].long()
    codes = torch.stack([pairs % 16, pairs // 16], -1).flatten(1)
    scales = stored[f"{name}_scale"].float() / stored[f"{name}_global_scale"]
    return torch.cat([q.E2M1, -q.E2M1])[codes] * scales.repeat_interleave(16, 1)


def twin_tensors(original, folder):
    """The original's tensors, with the values that the quantized folder gives them."""
    twin = oracle.read_tensors(folder)
    if _is_nvfp4(folder):
        return {name: twin[name] if name in twin else _from_nvfp4(twin, name) for name in original}
    for module, weight in stored_weights(original, folder).items():
        twin |= {f"{module}.weight": dequantize(weight), f"{module}.bias": weight.bias}
    return {name: twin[name] for name in original}


def plain_int4(weight):
    groups = torch.nn.functional.pad(weight.float(), (0, -weight.shape[1] % 64))
    groups = groups.unflatten(1, (-1, 64))
    scales = groups.abs().amax(2, keepdim=True) / 7
    return ((groups / scales).round() * scales).flatten(1)[:, : weight.shape[1]]


def plain_nvfp4(weight):
    return q.nvfp4("modelopt", float(weight.abs().max()) / (6 * 448))(weight)[1]


def plainly_rounded(original, folder):
    """The same layers as in the quantized folder, rounded to the nearest: in NVFP4 for
    `--format nvfp4`, and otherwise in int4 with groups of 64.
    """
    stored, rounded = oracle.read_tensors(folder), plain_nvfp4 if _is_nvfp4(folder) else plain_int4
    return {name: t if name in stored else rounded(t) for name, t in original.items()}


def kl(expected, got):
    return float((expected.exp() * (expected - got)).sum(-1).mean())


# Llama's relatives that cannot be looped.
_SIZES = families.SIZES | {"pad_token_id": 256, "bos_token_id": 257, "eos_token_id": 258}
RELATIVES = {
    "granite": (
        "GraniteForCausalLM",
        _SIZES | {"embedding_multiplier": 2.0, "logits_scaling": 2.0},
    ),
    "olmo2": ("Olmo2ForCausalLM", _SIZES),
    "phi3": ("Phi3ForCausalLM", _SIZES),
    "smollm3": ("SmolLM3ForCausalLM", _SIZES),
}


def write_model(family, folder, **config_changes):
    with patch.dict(families.MODELS, RELATIVES):
        return families.write_model(family, folder, **config_changes)


def with_tensors(model, tensors):
    twin = copy.deepcopy(model)
    assert not twin.load_state_dict(tensors, strict=False).unexpected_keys
    return twin
