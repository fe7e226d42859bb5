"""A layer's stored tensors: names, checks, and exact conversion to and from a `Weight`."""

import math
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from vllm_loop_plugin.kernels.w4.svdquant.reference import (
    INT4_GROUP,
    Weight,
    from_nibbles,
    to_nibbles,
)
from vllm_loop_plugin.quantization.fp4.formats import FLOATS, REMEDY, check_tensor
from vllm_loop_plugin.quantization.svdquant.format import Scheme
from vllm_loop_plugin.quantization.svdquant.layouts import Layout, awq_layouts, svdquant_layouts

OLDER_NAMES = {
    "lora_down": "proj_down",
    "lora_up": "proj_up",
    "smooth": "smooth_factor",
    "smooth_orig": "smooth_factor_orig",
}
_SVDQUANT = ("qweight", "wscales", "smooth_factor", "proj_down", "proj_up")
_AWQ = ("qweight", "wscales", "wzeros")


def _required(scheme: Scheme) -> tuple[str, ...]:
    return {Scheme.AWQ: _AWQ, Scheme.SMOOTHED_AWQ: (*_AWQ, "smooth_factor")}.get(scheme, _SVDQUANT)


def known_names(scheme: Scheme) -> tuple[str, ...]:
    """The last parts of the names that a layer's tensors may have."""
    if scheme.is_awq:
        return (*_required(scheme), "bias")
    outer_scales = ("wtscale", "wcscales") if scheme is Scheme.NVFP4 else ()
    return (*_SVDQUANT, "bias", "smooth_factor_orig", *outer_scales, *OLDER_NAMES)


def check_kinds(module: str, names: Collection[str], scheme: Scheme, has_bias: bool) -> None:
    """An unsigned layer always has a bias, which cancels the shift."""
    kinds = [OLDER_NAMES.get(name, name) for name in names]
    bias = ("bias",) if has_bias or scheme is Scheme.UNSIGNED_INT4 else ()
    for kind in (*_required(scheme), *bias):
        if kind not in kinds:
            hint = " If the layer is unquantized, list it in quantization_config.ignore."
            raise ValueError(
                f"The checkpoint lacks {module}.{kind}, which {scheme.value} needs. {REMEDY}"
                + (hint if "weight" in kinds else "")
            )
    for name in sorted(names):
        if name not in known_names(scheme) or OLDER_NAMES.get(name) in names:
            raise ValueError(f"Tensor {module}.{name} has no place in {scheme.value}. {REMEDY}")


def code_type(scheme: Scheme) -> torch.dtype:
    return torch.int32 if scheme.is_awq else torch.int8


def read_codes(words: Tensor, scheme: Scheme) -> Tensor:
    return from_nibbles(words, is_signed=scheme in (Scheme.INT4, Scheme.UNSIGNED_INT4))


def is_usable(kind: str, values: Tensor) -> bool:
    return bool(values.float().isfinite().all() and (kind != "smooth_factor" or values.all()))


def awq_can_hold(n: int, k: int) -> bool:
    """AWQ's layout has no padding; SVDQuant's holds any size."""
    return n % 4 == 0 and k % INT4_GROUP == 0


def stored_bytes(scheme: Scheme, n: int, k: int, rank: int) -> int:
    """Of the tensors that an [n, k] layer cannot do without."""
    is_awq, is_fp4 = scheme.is_awq, scheme is Scheme.NVFP4
    layouts = awq_layouts(n, k) if is_awq else svdquant_layouts(n, k, rank, is_fp4)
    bits = {"qweight": 4, "wscales": 8 if is_fp4 else 16}
    kinds = _required(scheme)
    return sum(math.prod(layouts[kind].stored) * bits.get(kind, 16) for kind in kinds) // 8


def check_sizes(module: str, scheme: Scheme, n: int, k: int) -> None:
    if scheme.is_awq and not awq_can_hold(n, k):
        raise ValueError(
            f"{module} has {n} outputs and {k} inputs, but AWQ holds only multiples of 4 and "
            f"{INT4_GROUP}. Keep the layer unquantized, and list it in quantization_config.ignore."
        )


def check_stored(
    name: str, kind: str, tensor: Tensor, scheme: Scheme, n: int, k: int, rank: int
) -> Layout:
    """The dtype and shape of one stored tensor of an [n, k] layer. Its values are not read."""
    if scheme.is_awq:
        layout = awq_layouts(n, k, pads_groups=tensor.shape[:1] != (k // INT4_GROUP,))[kind]
    else:
        layout = svdquant_layouts(n, k, rank, scheme is Scheme.NVFP4)[kind]
    if kind == "qweight":
        dtype = code_type(scheme)
        shape = (layout.stored[0], layout.stored[1] // (2 * dtype.itemsize))
        check_tensor(name, tensor, (dtype,), [shape])
        return layout
    is_e4m3 = kind == "wscales" and scheme is Scheme.NVFP4
    shapes = [layout.stored, ()] if kind == "wtscale" else [layout.stored]
    check_tensor(name, tensor, (torch.float8_e4m3fn,) if is_e4m3 else FLOATS, shapes)
    return layout


def unpack_tensor(
    name: str, kind: str, tensor: Tensor, scheme: Scheme, n: int, k: int, rank: int
) -> Tensor:
    """Checks one stored tensor, and returns it in order, without padding."""
    layout = check_stored(name, kind, tensor, scheme, n, k, rank)
    if kind == "qweight":
        return layout.crop(layout.read(read_codes(tensor.contiguous(), scheme)))
    padded = layout.read(tensor)
    values = layout.crop(padded)
    if kind.startswith("proj_") and padded.movedim(int(kind == "proj_up"), 0)[rank:].any():
        raise ValueError(f"Tensor {name} has a rank above the config's {rank}. {REMEDY}")
    if not is_usable(kind, values):
        what = "0, NaN" if kind == "smooth_factor" else "NaN"
        raise ValueError(f"Tensor {name} holds {what} or infinity. {REMEDY}")
    return values


def assemble(unpacked: Mapping[str, Tensor], scheme: Scheme) -> Weight:
    """From the results of `unpack_tensor`, by kind."""
    codes, factors = unpacked["qweight"], None
    if scheme is Scheme.NVFP4:
        factors = codes.new_ones(len(codes), dtype=torch.float32)
        factors = factors * unpacked.get("wtscale", 1) * unpacked.get("wcscales", 1)
    optional = map(unpacked.get, ("smooth_factor", "proj_down", "proj_up", "bias"))
    smoothing, down, up, bias = optional
    offsets, is_unsigned = unpacked.get("wzeros"), scheme is Scheme.UNSIGNED_INT4
    scales = unpacked["wscales"]
    return Weight(codes, scales, offsets, factors, smoothing, down, up, bias, is_unsigned)


def unpack(tensors: Mapping[str, Tensor], scheme: Scheme, n: int, k: int, rank: int = 0) -> Weight:
    """`tensors` are those of one [n, k] layer, by the last part of their names."""
    kinds = {OLDER_NAMES.get(name, name): (name, tensor) for name, tensor in tensors.items()}
    unpacked = {
        kind: unpack_tensor(name, kind, tensor, scheme, n, k, rank)
        for kind, (name, tensor) in kinds.items()
    }
    return assemble(unpacked, scheme)


def pack(weight: Weight) -> dict[str, Tensor]:
    """A layer's tensors by the last part of their names. They share no memory with the weight.

    Factors are stored in the dtype of the smoothing, so round them to it before the codes.
    """
    n, k = weight.codes.shape
    values = {"qweight": weight.codes, "wscales": weight.scales}
    if weight.offsets is not None:
        check_sizes("The layer", Scheme.AWQ, n, k)
        layouts, dtype = awq_layouts(n, k), weight.scales.dtype
        values["wzeros"] = weight.offsets
        if weight.smoothing is not None:
            values["smooth_factor"] = weight.smoothing
    else:
        if weight.smoothing is None or weight.down is None or weight.up is None:
            raise ValueError("An SVDQuant layer needs smoothing, down and up, if only of rank 0.")
        layouts, dtype = svdquant_layouts(n, k, weight.rank, weight.is_fp4), weight.smoothing.dtype
        values |= dict.fromkeys(("smooth_factor", "smooth_factor_orig"), weight.smoothing)
        values |= {"proj_down": weight.down, "proj_up": weight.up}
    values["bias"] = weight.codes.new_zeros(n, dtype=dtype) if weight.bias is None else weight.bias
    if weight.factors is not None:
        factors = weight.factors.to(dtype)
        assert weight.is_fp4, "only nvfp4 has factors"
        assert factors.float().equal(weight.factors), f"the factors must be exact in {dtype}"
        is_one_factor = bool((factors == factors[0]).all())
        values |= {"wtscale": factors[:1]} if is_one_factor else {"wcscales": factors}
    stored = {kind: layouts[kind].write(tensor) for kind, tensor in values.items()}
    words = torch.int8 if weight.offsets is None else torch.int32
    return stored | {"qweight": to_nibbles(stored["qweight"]).view(words)}
