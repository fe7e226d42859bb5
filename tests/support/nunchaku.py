"""Nunchaku's test vectors, random weights of any size, and checkpoints with dense twins."""

import json
import re
from pathlib import Path

import torch
from safetensors import safe_open

from tests.support import oracle, quantize
from vllm_loop_plugin.kernels.w4.svdquant.reference import Weight
from vllm_loop_plugin.quantization.svdquant.format import NunchakuFormat, Scheme
from vllm_loop_plugin.quantization.svdquant.tensors import pack, unpack

FOLDER = Path(__file__).parent.parent / "data" / "nunchaku"
VECTORS = (
    "svdq_int4",
    "svdq_int4_padded",
    "svdq_int4_unsigned",
    "svdq_nvfp4_wtscale",
    "svdq_nvfp4_wcscales",
    "awq_g64",
    "awq_g64_padded",
)
# The arguments of a `NunchakuFormat` that gives all layers one scheme.
FORMATS = {
    Scheme.INT4: {},
    Scheme.UNSIGNED_INT4: {"unsigned_layers": ("re:.*",)},
    Scheme.NVFP4: {"precision": "nvfp4"},
    Scheme.AWQ: {"awq_layers": ("re:.*",)},
    Scheme.SMOOTHED_AWQ: {"awq_layers": ("re:.*",), "version": 2},
}


class Vector:
    def __init__(self, name):
        self.packed, self.logical, self.ref = {}, {}, {}
        with safe_open(FOLDER / f"{name}.safetensors", "pt") as file:
            case, keys = json.loads(file.metadata()["case"]), file.keys()
            for key in keys:
                part, _, kind = key.partition(".")
                getattr(self, part)[kind] = file.get_tensor(key)
        self.n, self.k, self.rank = case["N"], case["K"], case.get("rank", 0)
        self.dtype = getattr(torch, case["dtype"])
        kind = "unsigned_int4" if case.get("act_unsigned") else case.get("precision", "awq")
        self.scheme = Scheme[kind.upper()]

    def weight(self):
        return unpack(self.packed, self.scheme, self.n, self.k, self.rank)


def distance(got, expected):
    got, expected = got.double().cpu(), expected.double().cpu()
    return float((got - expected).norm() / expected.norm())


def random_weight(scheme, n, k, rank=32, dtype=torch.bfloat16, bias=True, device="cpu"):
    """Outputs are about as large as inputs, and the branch makes a good part of them."""

    def between(low, high, *shape):
        return torch.empty(shape, device=device).uniform_(low, high)

    def codes(low):
        return torch.randint(low, low + 16, (n, k), dtype=torch.int8, device=device)

    unit = k**-0.5
    bias = between(-0.5, 0.5, n).to(dtype) if bias else None
    scales = (between(0.05, 0.3, n, -(-k // 64)) * unit).to(dtype)
    if scheme.is_awq:
        offsets = (-between(5, 10, *scales.shape) * scales).to(dtype)
        smoothing = None if scheme is Scheme.AWQ else between(-1, 1.5, k).exp().to(dtype)
        return Weight(codes(0), scales, offsets, smoothing=smoothing, bias=bias)
    rest = {
        "smoothing": between(-1, 1.5, k).exp().to(dtype),
        "down": (between(-1, 1, rank, k) * unit).to(dtype),
        "up": (between(-1, 1, n, rank) * max(rank, 1) ** -0.5).to(dtype),
        "bias": bias,
    }
    if scheme is Scheme.NVFP4:
        scales = between(2, 6, n, -(-k // 16)).exp().to(torch.float8_e4m3fn)
        factors = (between(1, 3, n) * unit / 1000).to(dtype).float()
        return Weight(codes(0), scales, factors=factors, **rest)
    return Weight(codes(-8), scales, is_unsigned=scheme is Scheme.UNSIGNED_INT4, **rest)


def quantizer(scheme, rank=16, shares=()):
    """For `quantize.quantize_tensors`: plain rounding around a random smoothing and branch.

    Layers with as many inputs share what `shares` names. The twin comes from the formulas.
    """
    drawn = {}

    def draw(name, *shape):
        values = torch.randn(shape)
        return drawn.setdefault((name, shape), values) if name in shares else values

    def run(dense):
        k = dense.shape[1]
        smoothing = (0.5 * draw("smoothing", k)).exp().bfloat16()
        down = (draw("down", rank, k) * k**-0.5).bfloat16()
        up = (dense.float() @ down.float().T).bfloat16()
        branch = up.float() @ down.float()
        if scheme.is_awq:
            smoothing, branch = torch.ones(k) if scheme is Scheme.AWQ else smoothing, 0
        groups = torch.nn.functional.pad((dense - branch) * smoothing, (0, -k % scheme.group))
        groups = groups.float().unflatten(1, (-1, scheme.group))
        largest, rest = groups.abs().amax(2, keepdim=True), (smoothing, down, up)
        if scheme is Scheme.NVFP4:
            factors = (largest.amax(1, keepdim=True) / 2000).bfloat16().float()
            scales = (largest / 6 / factors).to(quantize.E4M3)
            pairs, values = quantize.e2m1(groups / (scales.float() * factors))
            codes = torch.stack([pairs & 15, pairs >> 4], dim=2)
            values, rest = values * scales.float() * factors, (None, factors.flatten(), *rest)
        elif scheme.is_awq:
            offsets = groups.amin(2, keepdim=True).bfloat16()
            scales = ((groups.amax(2, keepdim=True) - offsets) / 15).bfloat16()
            codes = ((groups - offsets) / scales).round().clamp(0, 15)
            values, rest = codes * scales + offsets, (offsets[..., 0],)
            rest += () if scheme is Scheme.AWQ else (None, smoothing)
        else:
            scales = (largest / 7).bfloat16()
            codes = (groups / scales).round()
            values, rest = codes * scales, (None, None, *rest)
        stored = pack(Weight(codes.flatten(1)[:, :k].to(torch.int8), scales[..., 0], *rest))
        return stored, values.flatten(1)[:, :k] / smoothing + branch

    return run


def quantize_folder(folder, rules, stored_format, tensors=None):
    """Quantizes a checkpoint in place, and returns its twin's tensors."""
    tensors = tensors or oracle.read_tensors(folder)
    biases = {name: t for name, t in tensors.items() if re.search(r"layers.*proj.*bias", name)}
    others = {name: t for name, t in tensors.items() if name not in biases}
    stored, dense = quantize.quantize_tensors(others, rules)
    for name, bias in biases.items():
        is_svdquant = name.replace("bias", "proj_up") in stored
        padded = torch.nn.functional.pad(bias, (0, -len(bias) % 128), value=1)
        stored[name] = padded.view(-1, 2, 4, 2).transpose(1, 2).flatten() if is_svdquant else bias
    quantize.replace_tensors(folder, stored)
    quantize.update_config(folder, quantization_config=NunchakuFormat(**stored_format).to_dict())
    return dense | biases
