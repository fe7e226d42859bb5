"""A plan's perplexity, and how far its difference from the unlooped model may be chance.

Neighbouring tokens' losses are related. So the standard error comes from the paired differences
of long blocks of tokens (the method of batch means), and not from single tokens.
"""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from vllm_loop_plugin.tools.sweep.repeats import Repeat

CONFIDENCE = 0.95
_BLOCKS = 64


class Score(NamedTuple):
    """Changes are shares of the unlooped perplexity. All is infinite if the plan overflows."""

    repeat: Repeat
    perplexity: float
    change: float
    interval: tuple[float, float]  # of the change

    @property
    def is_better(self) -> bool:
        return self.interval[1] < 0


def t_quantile(tail: float, degrees: int) -> float:
    """The value that Student's t exceeds with this probability, by Peizer and Pratt's estimate."""
    z = NormalDist().inv_cdf(tail) / (degrees - 2 / 3 + 0.1 / degrees)
    return math.sqrt(degrees * math.expm1(z**2 * (degrees - 5 / 6)))


class Blocks:
    """The scored tokens, in consecutive blocks of about equal length."""

    def __init__(self, num_tokens: int) -> None:
        self.num_tokens = num_tokens
        self._of_token = np.arange(num_tokens) * min(_BLOCKS, num_tokens) // num_tokens
        self._sizes = np.bincount(self._of_token)

    def sums(self, first_token: int, losses: list[float]) -> np.ndarray:
        blocks = self._of_token[first_token : first_token + len(losses)]
        return np.bincount(blocks, losses, minlength=len(self._sizes))

    def perplexity(self, sums: np.ndarray) -> float:
        return float(np.exp(sums.sum() / self.num_tokens))

    @np.errstate(over="ignore", invalid="ignore")
    def score(self, repeat: Repeat, sums: np.ndarray, baseline: np.ndarray, tries: int) -> Score:
        """Of many plans, some look better by chance. So the intervals hold for all `tries` at once.

        That is Bonferroni's correction.
        """
        count, differences = len(self._sizes), sums - baseline
        mean = differences.sum() / self.num_tokens
        variance = np.square(differences - mean * self._sizes).sum() * count / (count - 1)
        error = np.sqrt(variance) / self.num_tokens
        margin = error * t_quantile((1 - CONFIDENCE) / 2 / tries, count - 1)
        figures = [self.perplexity(sums), *np.expm1([mean, mean - margin, mean + margin])]
        perplexity, change, low, high = np.where(np.isnan(figures), np.inf, figures).tolist()
        return Score(repeat, perplexity, change, (low, high))
