"""What the tests ask of an engine and of its oracle, and how the answers are compared."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

BF16_LIMIT = 0.03
FP32_LIMIT = 1e-4


@dataclass(frozen=True)
class Request:
    """Token ids, or text with one image. Each new token is forced, so decoding cannot drift."""

    prompt: list[int] | str
    steps: int = 8
    forced_token: int | None = 7  # None decodes greedily
    adapter: str | None = None
    decode_only: bool = False  # a prompt's log-probabilities would bypass the prefix cache
    embeddings: torch.Tensor | None = None  # sent in place of the prompt
    passes: int | None = None
    salt: str | None = None

    @property
    def has_image(self):
        return isinstance(self.prompt, str)

    @property
    def has_prefill(self):
        return not (self.has_image or self.decode_only)


# After the first forced 7, its n-gram draft is 7, 1, 2: one token right, and two wrong.
MISLEADS_NGRAMS = Request([4, 7, 7, 1, 2, 3, 4], steps=12)


class LogProbs(NamedTuple):
    prefill: torch.Tensor | None  # [prompt - 1, vocabulary]
    decode: torch.Tensor  # [steps, vocabulary]


def sample_image():
    return Image.fromarray(np.random.RandomState(0).randint(0, 256, (96, 128, 3), dtype=np.uint8))


def unequal_prompts(*lengths, **options):
    random = np.random.RandomState(1)
    return [Request(random.randint(0, 256, length).tolist(), **options) for length in lengths]


def distance(got, expected):
    """Relative L2 error of log-probabilities, each row centred."""
    assert got.shape == expected.shape
    got, expected = (t.float() - t.float().mean(-1, keepdim=True) for t in (got, expected))
    return float((got - expected).norm() / expected.norm())


def distances(answers, expected):
    return {
        f"{part} {index}": distance(got_part, expected_part)
        for index, pair in enumerate(zip(answers, expected, strict=True))
        for part, got_part, expected_part in zip(LogProbs._fields, *pair, strict=True)
        if expected_part is not None
    }


def assert_within(errors, limit):
    print("distances:", {part: round(error, 5) for part, error in errors.items()})
    assert errors
    assert all(error <= limit for error in errors.values()), errors


def assert_no_noisier(answers, expected, noisy):
    """For FP8 activations, whose rounding alone puts the oracle's `noisy` run past the limit."""
    limit = max(BF16_LIMIT, 1.5 * max(distances(noisy, expected).values()))
    assert limit < 5 * BF16_LIMIT
    assert_match(answers, expected, limit)


def assert_match(answers, expected, limit=BF16_LIMIT):
    assert_within(distances(answers, expected), limit)
