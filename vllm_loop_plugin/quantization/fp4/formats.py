"""FP4 formats on disk: the names of their tensors, and the checks on them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_loop_plugin.kernels.w4.fp4.reference import MXFP4_GROUP, NVFP4_GROUP

REMEDY = "Check that the quantization config describes these weights, or download them again."
# Tensors that change what a layer computes, in ways that the plugin does not implement.
UNSUPPORTED_TENSORS = {
    "pre_quant_scale": "NVFP4_AWQ",
    "svdquant_lora_a": "ModelOpt's SVDQuant",
    "svdquant_lora_b": "ModelOpt's SVDQuant",
}
FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def unsupported(what: str) -> ValueError:
    return ValueError(
        f"loop_fp4 does not support {what}. Use a plain NVFP4 or MXFP4 checkpoint, or name "
        "one of vLLM's own methods with --quantization."
    )


def split_layer(layer: str, kinds: str) -> ValueError:
    return ValueError(
        f"The quantization config splits {layer}, which vLLM runs as one layer: {kinds}. "
        "Quantize the checkpoint again with the same scheme for all of them."
    )


@dataclass(frozen=True)
class Fp4Format:
    """Block scales are `weight_scale` in every format; the other names differ."""

    name: str
    group: int
    codes: str
    global_scale: str | None = None
    input_scale: str | None = None
    divides: bool = False  # whether its global scales are reciprocals
    fp4_inputs: bool = False  # whether it was made for W4A4
    fp8_inputs: bool = False  # or for W4A8

    def check_codes(self, name: str, tensor: Tensor, rows: int, inputs: int) -> Tensor:
        check_tensor(name, tensor, (torch.uint8, torch.int8), [(rows, inputs // 2)])
        return tensor.view(torch.uint8)

    def check_bias(self, name: str, tensor: Tensor, rows: int) -> Tensor:
        check_tensor(name, tensor, FLOATS, [(rows,)])
        return tensor

    def check_scales(self, name: str, tensor: Tensor, rows: int, inputs: int) -> Tensor:
        is_e4m3 = self.group == NVFP4_GROUP
        if not is_e4m3 and tensor.dtype in FLOATS:
            tensor = _as_e8m0(name, tensor)
        dtypes = (torch.float8_e4m3fn,) if is_e4m3 else (torch.uint8, torch.float8_e8m0fnu)
        check_tensor(name, tensor, dtypes, [(rows, inputs // self.group)])
        bits = tensor.view(torch.uint8)  # a cast would convert E8M0 by value
        if not bits.is_meta and ((bits | 0x80 if is_e4m3 else bits) == 0xFF).any():
            raise ValueError(f"Tensor {name} holds NaN. {REMEDY}")
        return tensor if is_e4m3 else bits

    def multiplier(self, name: str, tensor: Tensor) -> Tensor:
        """A global scale as the FP32 number to multiply by."""
        check_tensor(name, tensor, FLOATS, [(), (1,)])
        value = tensor.float().reshape(())
        value = value.reciprocal() if self.divides else value
        if not (value.is_meta or (value.isfinite() and value >= 0)):
            raise ValueError(f"Tensor {name} is {tensor.item()}, which is no scale. {REMEDY}")
        return value


def _as_e8m0(name: str, scales: Tensor) -> Tensor:
    mantissas, exponents = scales.double().frexp()
    is_power = (mantissas == 0.5) & (exponents >= -126)
    if not is_power.all():
        found = scales[~is_power][0].item()
        raise ValueError(
            f"Tensor {name} holds {found}, but MXFP4's scales are powers of two. {REMEDY}"
        )
    return (exponents + 126).to(torch.uint8)


def random_fp4(fp4: Fp4Format, codes: Tensor, scale_bits: Tensor) -> float:
    """Fills a weight for `load_format="dummy"`, whose values need not be valid scales.

    Returns its global scale.
    """
    codes.random_(256)
    unit, factor = (0x38, 2.0**-11) if fp4.group == NVFP4_GROUP else (127 - 11, 1.0)
    scale_bits.random_(unit - 4, unit + 1)
    return factor


def check_tensor(
    name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...], shapes: list[tuple[int, ...]]
) -> None:
    if tensor.dtype not in dtypes or tensor.shape not in shapes:
        raise ValueError(
            f"Tensor {name} is {tensor.dtype} of shape {list(tensor.shape)}, but the layer needs "
            f"{dtypes[0]} of shape {list(shapes[0])}. {REMEDY}"
        )


MODELOPT_NVFP4 = Fp4Format("NVFP4", NVFP4_GROUP, "weight", "weight_scale_2", "input_scale")
COMPRESSED_NVFP4 = Fp4Format(
    "NVFP4", NVFP4_GROUP, "weight_packed", "weight_global_scale", "input_global_scale", divides=True
)
COMPRESSED_MXFP4 = Fp4Format("MXFP4", MXFP4_GROUP, "weight_packed")
PLAIN_MXFP4 = Fp4Format("MXFP4", MXFP4_GROUP, "weight")
