"""The cases on which the DeltaNet kernel is checked. See `kernels/runtime/self_check.py`."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from vllm_loop_plugin.families.sensenova.kernels.deltanet import decode, reference
from vllm_loop_plugin.families.sensenova.kernels.deltanet.reference import (
    CONV_WIDTH,
    HEAD_SIZE,
    DeltaNet,
    Requests,
)
from vllm_loop_plugin.kernels.runtime.samples import seeded_normal
from vllm_loop_plugin.kernels.runtime.self_check import Case

BATCHES = (1, 4, 16, 64)


def cases(
    key_heads: int, value_heads: int, hidden: int, dtype: torch.dtype, device: torch.device
) -> Iterator[Case]:
    draw, slots = seeded_normal(device, dtype), 1 + BATCHES[-1]
    channels = (2 * key_heads + value_heads) * HEAD_SIZE
    layer = DeltaNet(
        ba=draw(2 * value_heads, hidden) / hidden**0.5,
        conv=draw(channels, CONV_WIDTH) / 2,
        a_log=draw(value_heads).float() - 3,
        dt_bias=draw(value_heads).float(),
        norm=1 + draw(HEAD_SIZE) / 4,
        eps=1e-6,
        conv_states=draw(slots, CONV_WIDTH - 1, channels),
        states=seeded_normal(device, torch.float32)(slots, value_heads, HEAD_SIZE, HEAD_SIZE),
    )
    for batch in BATCHES:
        requests = Requests(torch.arange(1, 1 + batch, dtype=torch.int32, device=device)[:, None])
        inputs = draw(batch, hidden), draw(batch, channels + value_heads * HEAD_SIZE)
        step = (*inputs, layer, requests)
        ours, rival = (functools.partial(work, *step) for work in (decode.decode, _in_vllm))
        yield Case(batch, functools.partial(_two_steps, *step), ours, rival)


def _two_steps(x: Tensor, qkvz: Tensor, layer: DeltaNet, requests: Requests) -> tuple[Tensor, ...]:
    """The second step reads the caches that the first has written."""
    used = slice(1 + len(x))
    twin = layer._replace(
        conv_states=layer.conv_states[used].clone(), states=layer.states[used].clone()
    )
    return tuple(
        torch.cat([step(x, qkvz, caches, requests) for _ in range(2)])
        for step, caches in ((decode.decode, layer), (reference.decode, twin))
    )


def _in_vllm(x: Tensor, qkvz: Tensor, layer: DeltaNet, requests: Requests) -> Tensor:
    """The four kernels that vLLM's layer launches between the same two projections."""
    from vllm.model_executor.layers.mamba.ops.causal_conv1d import causal_conv1d_update
    from vllm.third_party.flash_linear_attention import ops
    from vllm.third_party.flash_linear_attention.ops.layernorm_guard import rmsnorm_fn

    assert layer.ba is not None
    slots, channels = requests.slots[:, 0], len(layer.conv)
    b, a = torch.nn.functional.linear(x, layer.ba).chunk(2, dim=1)
    past = layer.conv_states.transpose(1, 2)
    mixed = causal_conv1d_update(
        qkvz[:, :channels], past, layer.conv, None, "silu", conv_state_indices=slots
    )
    output = x.new_empty(len(x), 1, len(layer.a_log), HEAD_SIZE)
    ops.fused_recurrent_gated_delta_rule_packed_decode(
        mixed, a, b, layer.a_log, layer.dt_bias, HEAD_SIZE**-0.5, layer.states, output, slots, True
    )
    rows = output.view(-1, HEAD_SIZE)  # vLLM reads its gates in place, so any of their size will do
    return rmsnorm_fn(rows, layer.norm, None, z=rows, eps=layer.eps)
