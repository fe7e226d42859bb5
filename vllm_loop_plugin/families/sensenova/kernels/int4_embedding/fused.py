"""The lookup on a GPU, as a `torch.library` op. See `reference` for the arguments."""

import torch
import triton
from torch import Tensor

from vllm_loop_plugin.families.sensenova.kernels.int4_embedding import triton_kernels
from vllm_loop_plugin.families.sensenova.kernels.int4_embedding.reference import PER_WORD
from vllm_loop_plugin.kernels.runtime.ops import custom_op


def _output(
    ids: Tensor, codes: Tensor, zeros: Tensor, scales: Tensor, dtype: torch.dtype
) -> Tensor:
    return codes.new_empty(*ids.shape, PER_WORD * codes.shape[1], dtype=dtype)


@custom_op(fake=_output)
def int4_embedding(
    ids: Tensor, codes: Tensor, zeros: Tensor, scales: Tensor, dtype: torch.dtype
) -> Tensor:
    rows = _output(ids, codes, zeros, scales, dtype)
    hidden = rows.shape[-1]
    triton_kernels.look_up[(ids.numel(),)](
        ids.contiguous(), codes, zeros, scales, rows,
        H=hidden, GROUPS=scales.shape[1], BLOCK_H=triton.next_power_of_2(hidden), num_warps=8,
    )  # fmt: skip
    return rows
