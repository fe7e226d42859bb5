"""Nunchaku's test vectors, and random weights of any size."""

import json
from pathlib import Path

import torch
from safetensors import safe_open

from vllm_loop_plugin.kernels.svdquant.reference import Weight
from vllm_loop_plugin.quantization.nunchaku.format import Scheme
from vllm_loop_plugin.quantization.nunchaku.tensors import unpack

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
    if scheme is Scheme.AWQ:
        offsets = (-between(5, 10, *scales.shape) * scales).to(dtype)
        return Weight(codes(0), scales, offsets, bias=bias)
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
