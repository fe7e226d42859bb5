"""The tensors of one weight file as meta tensors, which have a shape and a dtype but no values."""

import pickle
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from vllm_loop_plugin.checkpoint.diagnose import DOWNLOAD_AGAIN, refuse_unfinished

Headers = dict[str, Tensor]
Weights = Iterable[tuple[str, Tensor]]

PLAIN_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_DTYPES = {
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": torch.bfloat16,
    "BOOL": torch.bool,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
}


def meta_tensor(dtype: str, shape: Sequence[int]) -> Tensor:
    """`dtype` is spelt as in safetensors. A rare one that is not in the table counts as bytes."""
    return torch.empty(shape, dtype=_DTYPES.get(dtype, torch.uint8), device="meta")


def read_header(path: Path) -> Headers:
    if path.suffix != ".safetensors":
        return read_pickle(path, "meta")
    try:
        with safe_open(path, framework="pt") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            return {name: meta_tensor(t.get_dtype(), t.get_shape()) for name, t in slices.items()}
    except (SafetensorError, OSError) as error:
        raise ValueError(
            f"{path} is missing, cut short or no safetensors file ({error}). {DOWNLOAD_AGAIN}"
        ) from None


def read_pickle(path: Path, device: str) -> dict[str, Tensor]:
    """Memory-maps the file, unless it is in the format that PyTorch used before 1.6."""
    refuse_unfinished(path)
    is_zip = zipfile.is_zipfile(path)
    try:
        return dict(torch.load(path, map_location=device, mmap=is_zip, weights_only=True))
    except (OSError, RuntimeError, EOFError, TypeError, pickle.UnpicklingError):
        message = f"{path} is cut short or holds more than tensors. {DOWNLOAD_AGAIN}"
        raise ValueError(message) from None
