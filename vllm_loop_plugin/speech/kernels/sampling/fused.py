"""Launches the kernel, with the arguments of `reference.draw`."""

from torch import Tensor
from triton import next_power_of_2

from vllm_loop_plugin.kernels.runtime.ops import pdl_options
from vllm_loop_plugin.speech.kernels.sampling import triton_kernels
from vllm_loop_plugin.speech.kernels.sampling.reference import Draws


def draw(
    logits: Tensor,
    codebook: int,
    batch: Tensor,
    draws: Draws,
    table: Tensor,
    frame_codes: Tensor,
    embedded: Tensor,
) -> None:
    """All tensors are contiguous, and a frame's draws start with codebook 0.

    Rows may share a slot only if its codes are all drawn.
    """
    (rows, vocabulary), hidden = logits.shape, table.shape[1]
    triton_kernels.draw[(rows,)](
        logits,
        batch,
        *draws,
        table,
        frame_codes,
        embedded,
        codebook,
        IS_FIRST=codebook == 0,
        VOCABULARY=vocabulary,
        FRAMES=draws.codes.shape[1],
        CODEBOOKS=draws.codes.shape[2],
        HIDDEN=hidden,
        BLOCK_CODES=next_power_of_2(vocabulary),
        BLOCK_HIDDEN=next_power_of_2(hidden),
        num_warps=4,
        **pdl_options(logits.device),
    )
