"""What the quantizer needs to know about a format."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vllm_loop_plugin.kernels.w4.svdquant.reference import Weight
from vllm_loop_plugin.tools.folders.source import Source
from vllm_loop_plugin.tools.quantize.architecture import Architecture
from vllm_loop_plugin.tools.quantize.decoder import Reader


class Target(ABC):
    name: str  # the value of `--format`
    rank = 0  # of the low-rank correction
    # A layer stays unquantized unless its numbers of outputs and inputs are multiples of these.
    multiples = (1, 1)
    # What selects the plugin's kernels for a model that is not looped.
    serving_flags: tuple[str, ...] = ()

    def holds(self, outputs: int, inputs: int) -> bool:
        return outputs % self.multiples[0] == inputs % self.multiples[1] == 0

    @abstractmethod
    def stored_bytes(self, outputs: int, inputs: int) -> int:
        """Of one quantized module."""

    @abstractmethod
    def fit(self, matrix: Tensor, hessian: Tensor, dtype: torch.dtype) -> Weight:
        """`dtype` is that of any 16-bit tensors."""

    @abstractmethod
    def pack(self, weight: Weight) -> dict[str, Tensor]:
        """One module's tensors, by the last part of their names. They may include its bias."""

    @abstractmethod
    def config(self, unquantized: Sequence[str], architecture: Architecture) -> dict[str, Any]:
        """The `quantization_config`. `unquantized` names linear modules in the stored layers."""

    @abstractmethod
    def reader(self, written: Source, device: torch.device) -> Reader:
        """Returns a function that reads a tensor, dequantized, by its original name and shape."""
