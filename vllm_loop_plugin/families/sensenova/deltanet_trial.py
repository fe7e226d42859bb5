"""The made-up step on which the fused DeltaNet layer is compared with vLLM's."""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadata

from vllm_loop_plugin.kernels.runtime.samples import Draw
from vllm_loop_plugin.loop.fused.step import Trial

_REQUESTS = 2


def deltanet_trial(layer: Any, draw: Draw) -> Trial:
    """With drafts, the last step had one rejected. With ReplaySSM, the second request flushes."""
    tokens, rows = layer.most_tokens, _REQUESTS * layer.most_tokens
    ints = torch.arange(rows + 1, dtype=torch.int32, device=layer.A_log.device)
    slots, starts = ints[1:].view(tokens, _REQUESTS).T.contiguous(), ints[::tokens].contiguous()
    metadata = GDNAttentionMetadata(
        num_prefills=0,
        num_prefill_tokens=0,
        num_decodes=0,
        num_decode_tokens=0,
        num_spec_decodes=0,
        num_spec_decode_tokens=0,
        num_actual_tokens=rows,
    )
    if tokens > 1:
        metadata.num_spec_decodes, metadata.num_spec_decode_tokens = _REQUESTS, rows
        metadata.spec_query_start_loc, metadata.spec_state_indices_tensor = starts, slots
        metadata.spec_sequence_masks = slots[:, 0] > 0
        metadata.num_accepted_tokens = ints.new_full([_REQUESTS], tokens - 1)
    else:
        metadata.num_decodes = metadata.num_decode_tokens = _REQUESTS
        metadata.non_spec_query_start_loc = starts
        metadata.non_spec_state_indices_tensor = slots[:, 0]
        metadata.write_pos_d = ints.new_zeros(_REQUESTS)
        metadata.is_flush_d = ints.new_zeros(_REQUESTS, dtype=torch.int8)
    past, states, *ring = (draw(1 + rows, *shape) for shape in layer.get_state_shape())
    cache = (past, states.float(), *(_plausible_ring(layer, *ring) if ring else ()))
    return Trial(layer, layer.prefix, metadata, cache, (draw(rows, layer.hidden_size),))


def _plausible_ring(
    layer: Any, deltas: Tensor, keys: Tensor, gates: Tensor, trackers: Tensor
) -> tuple[Tensor, ...]:
    window, verifies = layer.replayssm_buffer_len, layer.most_tokens > 1
    trackers = torch.zeros_like(trackers, dtype=torch.int32)
    trackers[1, int(verifies)] = (window - layer.most_tokens) // 2
    trackers[2, int(verifies)] = window - 1 + verifies
    gates = -gates.float().abs() / 8
    unit_keys = torch.nn.functional.normalize(keys.float(), dim=-1)
    return deltas.float(), unit_keys, gates.cumsum(-1) if verifies else gates, trackers
