"""The sizes and the layout of a 4-bit weight, which a kernel is compiled for."""

from typing import NamedTuple

import torch

PAD_N, PAD_K = 256, 128


class Shape(NamedTuple):
    n: int
    k: int
    group: int  # inputs per byte of scales
    dtype: torch.dtype
    native_order: bool = False  # see `fp4/humming_layout.py`
    row_major: bool = False  # see `fp4/blackwell_layout.py`

    @property
    def padded_n(self) -> int:
        return self.n if self.row_major else self.n + -self.n % PAD_N

    @property
    def padded_k(self) -> int:
        return self.k + -self.k % PAD_K

    @property
    def can_be_gated(self) -> bool:
        """A warp's 64 outputs must not lie in both halves of a `gate_up_proj`."""
        return self.n % 128 == 0

    def constants(self) -> dict[str, int]:
        """What every 4-bit kernel is compiled with."""
        padded = {"padded_n": self.padded_n, "padded_k": self.padded_k}
        is_bf16 = self.dtype == torch.bfloat16
        codes = {
            "group": self.group,
            "native_order": self.native_order,
            "row_major": self.row_major,
        }
        return {"n": self.n, "k": self.k, "bf16": is_bf16} | codes | padded
