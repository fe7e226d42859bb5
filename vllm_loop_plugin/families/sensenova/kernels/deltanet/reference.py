"""The specification of a DeltaNet decode step, on vLLM's cache layout."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

HEAD_SIZE = 128  # of keys and of values
CONV_WIDTH = 4
MOST_TOKENS = 8  # of one request in one step: the last accepted token, and the drafts


class DeltaNet(NamedTuple):
    """One visit's weights and caches, on this rank. `channels` are those of q, k and v in turn."""

    ba: Tensor | None  # [2 * value heads, hidden], or None if the caller applies `in_proj_ba`
    conv: Tensor  # [channels, CONV_WIDTH]
    a_log: Tensor  # [value heads], FP32
    dt_bias: Tensor  # [value heads], FP32
    norm: Tensor  # [HEAD_SIZE]
    eps: float
    conv_states: Tensor  # [slots, positions, channels], with any strides
    states: Tensor  # [slots, value heads, HEAD_SIZE of values, HEAD_SIZE of keys], FP32

    @property
    def heads(self) -> tuple[int, int]:
        """The numbers of key heads and of value heads."""
        value_heads = len(self.a_log)
        return (len(self.conv) // HEAD_SIZE - value_heads) // 2, value_heads


class Ring(NamedTuple):
    """With ReplaySSM, a stored state is a checkpoint, and the updates since then wait in a ring.

    A step appends its updates, and stores a state only when it flushes. vLLM tracks the ring in one
    way for plain decoding and in another with drafts, where `Requests.starts` is given.
    """

    deltas: Tensor  # [slots, value heads, length, HEAD_SIZE], FP32 like the next two
    keys: Tensor  # [slots, key heads, length, HEAD_SIZE]
    gates: Tensor  # [slots, value heads, length]: log decays; with drafts, their running sum
    # int32. Each request's number of updates; with drafts [slots, 2], the first one's place too.
    positions: Tensor
    flushes: Tensor | None  # int8 [requests]. With drafts, a step flushes if it exceeds `window`
    window: int


class Requests(NamedTuple):
    """The batch, in int32 as vLLM's attention metadata has it. Slot 0 marks padding.

    Each token's recurrent state goes to a slot of its own, so the next step can start from that of
    the last accepted token. A request's first slot also holds the convolution's past inputs. With
    a ring, it is the only one used.
    """

    slots: Tensor  # [requests, most tokens]
    starts: Tensor | None = None  # [requests + 1], or None if each request has one token
    accepted: Tensor | None = None  # [requests]: how many tokens of the previous step were kept
    ring: Ring | None = None


class _Checkpoint:
    """One request's use of its ring, during a step of `tokens` tokens."""

    def __init__(self, stored: Tensor, ring: Ring, request: int, slot: int, tokens: int) -> None:
        self._stored, self._verifies = stored, ring.flushes is None
        self._deltas, self._keys, self._gates = (each[slot] for each in ring[:3])
        if ring.flushes is None:
            start, count = ring.positions[slot].tolist()
            self._flushes = count + tokens > ring.window
        else:
            start, count = 0, int(ring.positions[request])
            self._flushes = bool(ring.flushes[request])
        places = [(start + i) % self._gates.shape[1] for i in range(count + tokens)]
        self._used, self._free = places[:count], places[count:]

    def current_state(self) -> Tensor:
        state, self._sum = self._stored, torch.zeros_like(self._gates[:, 0])
        for place in self._used:
            gate = self._gates[:, place] - self._sum * self._verifies
            keys = self._keys[:, place].repeat_interleave(len(state) // len(self._keys), dim=0)
            state = _updated(state, gate, self._deltas[:, place], keys)
            self._sum += gate
        if self._verifies and self._flushes:
            self._stored[:], self._sum[:] = state, 0
        return state

    def record(self, state: Tensor, gate: Tensor, delta: Tensor, keys: Tensor) -> None:
        if self._flushes and not self._verifies:
            self._stored[:] = state
            return
        place, self._sum = self._free.pop(0), self._sum + gate
        self._deltas[:, place], self._keys[:, place] = delta, keys[:: len(keys) // len(self._keys)]
        self._gates[:, place] = self._sum if self._verifies else gate


def _updated(state: Tensor, gate: Tensor, delta: Tensor, keys: Tensor) -> Tensor:
    return state * gate.exp()[:, None, None] + delta[..., None] * keys[:, None]


def decode(x: Tensor, qkvz: Tensor, layer: DeltaNet, requests: Requests) -> Tensor:
    """Updates the caches, and returns the input of `out_proj`. Rows of padding are unspecified.

    `x` is the layer's input, or the output of `in_proj_ba` if `layer.ba` is None.
    """
    key_heads, value_heads = layer.heads
    b, a = (x.float() if layer.ba is None else x.float() @ layer.ba.float().T).chunk(2, dim=-1)
    gates = -layer.a_log.exp() * functional.softplus(a + layer.dt_bias)
    qkv, z = qkvz.split([len(layer.conv), value_heads * HEAD_SIZE], dim=-1)
    output = torch.zeros(len(x), value_heads, HEAD_SIZE, device=x.device)
    starts = range(len(x) + 1) if requests.starts is None else requests.starts.tolist()
    for request, slots in enumerate(requests.slots.tolist()):
        tokens = range(starts[request], starts[request + 1])
        kept = 0 if requests.accepted is None else int(requests.accepted[request]) - 1
        if not tokens or slots[0] <= 0:
            continue
        past = layer.conv_states[slots[0]]
        inputs = torch.cat([past[kept : kept + CONV_WIDTH - 1], qkv[tokens.start : tokens.stop]])
        past[: len(inputs) - 1] = inputs[1:]
        windows = inputs.float().unfold(0, CONV_WIDTH, 1)
        mixed = functional.silu((windows * layer.conv).sum(-1)).unflatten(1, (-1, HEAD_SIZE))
        qk, v = mixed.split([2 * key_heads, value_heads], dim=1)
        qk = qk * torch.rsqrt(qk.square().sum(-1, keepdim=True) + 1e-6)
        q, k = qk.repeat_interleave(value_heads // key_heads, dim=1).chunk(2, dim=1)
        checkpoint = requests.ring and _Checkpoint(
            layer.states[slots[0]], requests.ring, request, slots[0], len(tokens)
        )
        state = checkpoint.current_state() if checkpoint else layer.states[slots[kept]]
        for step, token in enumerate(tokens):
            recalled = gates[token, :, None].exp() * (state * k[step, :, None]).sum(-1)
            update = (gates[token], b[token, :, None].sigmoid() * (v[step] - recalled), k[step])
            state = _updated(state, *update)
            output[token] = (state * q[step, :, None]).sum(-1) * HEAD_SIZE**-0.5
            if checkpoint:
                checkpoint.record(state, *update)
            else:
                layer.states[slots[step]] = state
    normed = functional.rms_norm(output, (HEAD_SIZE,), layer.norm.float(), layer.eps)
    return (normed.flatten(1) * functional.silu(z.float())).to(qkvz.dtype)
