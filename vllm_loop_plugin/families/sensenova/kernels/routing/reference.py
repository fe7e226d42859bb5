"""The routed residual in plain PyTorch: specification, test oracle and CPU path.

T tokens carry S streams of width H. A router gives each token one row of FP32 logits:
S read gates, S write gates and, unless the mix is the identity, an S x S matrix.
Every cast to the model's dtype is one that the publisher's implementation makes.
"""

import torch
from torch import Tensor

# Fixed by the model; not the `rms_norm_eps` of its config.
ROUTER_EPS = 1e-6


def _unit_rms(x: Tensor, eps: float) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def router_logits(streams: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """[T, S, H], [rows, S * H], [rows] -> [T, rows]."""
    return torch.nn.functional.linear(_unit_rms(streams.flatten(1), ROUTER_EPS), weight, bias)


def write_gates(logits: Tensor, num_streams: int) -> Tensor:
    """[T, rows] -> [T, S]."""
    return 2 * logits[:, num_streams : 2 * num_streams].sigmoid()


def mixing_matrix(logits: Tensor, num_streams: int, iterations: int) -> Tensor:
    """[T, rows] -> [T, S, S]; entry (i, j) is the share of old stream j in new stream i."""
    log_mix = logits[:, 2 * num_streams :].unflatten(1, (num_streams, num_streams))
    # Trained routers are far from converged, so no round can be skipped.
    for _ in range(iterations):
        log_mix = log_mix - log_mix.logsumexp(2, keepdim=True)
        log_mix = log_mix - log_mix.logsumexp(1, keepdim=True)
    return log_mix.exp()


def read(streams: Tensor, logits: Tensor, pre_scale: float) -> Tensor:
    """[T, S, H], [T, rows] -> [T, H]: a sublayer's input, before its norm."""
    gates = logits[:, : streams.shape[1]].sigmoid().to(streams.dtype)
    return (gates.float()[:, :, None] * streams.float()).sum(1).to(streams.dtype) * pre_scale


def merge(update: Tensor, streams: Tensor, logits: Tensor, iterations: int) -> Tensor:
    """Mix the streams [T, S, H] and add a sublayer's output [T, H] to each."""
    num_streams, dtype = streams.shape[1], streams.dtype
    if logits.shape[1] > 2 * num_streams:
        mix = mixing_matrix(logits, num_streams, iterations).to(dtype)
        streams = (mix.float()[..., None] * streams.float()[:, None]).sum(2).to(dtype)
    return streams + write_gates(logits, num_streams).to(dtype)[:, :, None] * update[:, None]


def route(
    update: Tensor,
    residual: Tensor | None,
    logits: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    norm_weight: Tensor,
    norm_eps: float,
    pre_scale: float,
    iterations: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Finish one sublayer and prepare the input of the next.

    Args:
        update: [T, H], the finished sublayer's output.
        residual: its streams [T, S, H]. After a plain layer, the residual [T, H] or None:
            each stream then starts as the complete hidden state.
        logits: [T, rows] from the finished sublayer's router, or None after a plain layer.
        weight, bias: [rows, S * H] and [rows] in FP32, the next sublayer's router.
        norm_weight: [H], the next sublayer's norm, which scales by 1 + weight.

    Returns:
        The next sublayer's normed input [T, H], its streams and its logits.
    """
    if logits is None:
        hidden = update if residual is None else update + residual
        streams = hidden[:, None].repeat(1, weight.shape[1] // hidden.shape[1], 1)
    else:
        assert residual is not None
        streams = merge(update, residual, logits, iterations)
    logits = router_logits(streams, weight, bias)
    normed = _unit_rms(read(streams, logits, pre_scale), norm_eps) * (1 + norm_weight.float())
    return normed.to(update.dtype), streams, logits


def collapse(update: Tensor, streams: Tensor, logits: Tensor, iterations: int) -> Tensor:
    """Finish the last routed sublayer and average its streams into [T, H]."""
    return merge(update, streams, logits, iterations).float().mean(1).to(update.dtype)
