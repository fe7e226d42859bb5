"""The specification of a draw, in PyTorch. It never waits for the device."""

from typing import NamedTuple

import torch

FREE, SEEN, BANNED = 0, 1, 2
UNDRAWN = -1
_LOW = 0xFFFFFFFF


class Draws(NamedTuple):
    """What each request's draws depend on, by its slot."""

    seeds: torch.Tensor  # [slots] int64
    # [slots, 2, 4] FP32: temperature, top-k, top-p and penalty, for codebook 0 and for the rest
    settings: torch.Tensor
    marks: torch.Tensor  # [slots, first vocabulary] int8: FREE, SEEN or BANNED in codebook 0
    codes: torch.Tensor  # [slots, frames, codebooks] int16. A code that is there already stays.


def _mix(bits: torch.Tensor) -> torch.Tensor:
    """MurmurHash3's finalizer, on the low 32 bits."""
    bits = bits & _LOW
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B & _LOW
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35 & _LOW
    return bits ^ (bits >> 16)


def gumbel_noise(seeds: torch.Tensor, draws: torch.Tensor, vocabulary: int) -> torch.Tensor:
    """[rows, vocabulary] for each row's seed and the number of its draw."""
    keys = _mix(_mix(seeds + _mix(draws + 1)) ^ (seeds >> 32))
    bits = _mix(keys[:, None] ^ _mix(torch.arange(1, vocabulary + 1, device=seeds.device)))
    uniform = ((bits >> 9).float() + 0.5) * 2.0**-23
    return -torch.log(-torch.log(uniform))


def _truncate(scores: torch.Tensor, top_k: torch.Tensor, top_p: torch.Tensor) -> torch.Tensor:
    """Top-k, then top-p. Equal scores stay or go together."""
    ranked = scores.sort(descending=True).values
    last = torch.where(top_k > 0, top_k, torch.inf).clamp(max=scores.shape[1]).long() - 1
    ranked = ranked.masked_fill(ranked < ranked.gather(1, last), -torch.inf)
    masses = ranked.softmax(1)
    is_kept = ((masses.cumsum(1) - masses < top_p) | (top_p >= 1)) & (ranked > -torch.inf)
    lowest = ranked.masked_fill(~is_kept, torch.inf).amin(1, keepdim=True)
    return scores.masked_fill(scores < lowest, -torch.inf)


def draw(
    logits: torch.Tensor,
    codebook: int,
    batch: torch.Tensor,
    draws: Draws,
    table: torch.Tensor,
    frame_codes: torch.Tensor,
    embedded: torch.Tensor,
) -> None:
    """Draws from `logits` [rows, vocabulary] for the slots and frames in `batch` [2, rows].

    The code goes to `draws` and to `frame_codes` [rows, codebooks], and its row of `table`
    to `embedded` [rows, hidden].
    """
    slots, frames = batch.long()
    settings = draws.settings[:, min(codebook, 1)][slots]
    temperature, top_k, top_p, penalty = settings[:, :, None].unbind(1)
    scores = logits.float()
    if codebook == 0:
        marks = draws.marks[slots]
        penalized = torch.where(scores > 0, scores / penalty, scores * penalty)
        scores = torch.where(marks == SEEN, penalized, scores)
        scores = scores.masked_fill(marks == BANNED, -torch.inf)
    is_greedy = temperature == 0
    kept = _truncate(scores / temperature.masked_fill(is_greedy, 1), top_k, top_p)
    number = frames * frame_codes.shape[1] + codebook
    noise = gumbel_noise(draws.seeds[slots], number, scores.shape[1])
    drawn = torch.where(is_greedy, scores, kept + noise).argmax(1)

    history = draws.codes[:, :, codebook]
    earlier = history[slots, frames].long()
    codes = torch.where(earlier == UNDRAWN, drawn, earlier)
    history[slots, frames] = codes.short()
    if codebook == 0:
        draws.marks[slots, codes] = draws.marks[slots, codes].clamp(min=SEEN)
    frame_codes[:, codebook] = codes
    torch.index_select(table, 0, codes, out=embedded)
