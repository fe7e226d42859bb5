"""The uncertainty that a sweep reports."""

import math

import numpy as np
import pytest

from vllm_loop_plugin.tools.sweep.repeats import UNLOOPED
from vllm_loop_plugin.tools.sweep.statistics import Blocks, t_quantile


@pytest.mark.parametrize(
    ("tail", "degrees", "in_tables"),
    [(0.025, 7, 2.365), (0.0005, 7, 5.408), (0.025, 60, 2.000), (0.0005, 60, 3.460)],
)
def test_students_t(tail, degrees, in_tables):
    assert t_quantile(tail, degrees) == pytest.approx(in_tables, rel=0.01)


def score(losses, baseline, tries=1):
    blocks = Blocks(len(losses))
    in_two_batches = blocks.sums(0, losses[:5]) + blocks.sums(5, losses[5:])
    return blocks.score(UNLOOPED, in_two_batches, blocks.sums(0, baseline), tries)


def test_a_shift_of_every_loss_is_certain():
    baseline = np.random.default_rng(0).exponential(3, 1000)
    _, perplexity, change, interval = found = score(baseline - 0.01, baseline)
    assert perplexity == pytest.approx(math.exp(baseline.mean() - 0.01))
    assert (change, *interval) == pytest.approx((math.expm1(-0.01),) * 3)
    assert found.is_better


@pytest.mark.parametrize("tries", [1, 20])
def test_plans_that_change_nothing_differ_in_one_sweep_of_twenty(tries):
    """Runs of ten tokens share their noise, so tokens taken one by one would look far too sure."""
    random, baseline = np.random.default_rng(0), np.full(6400, 3.0)

    def differs():
        low, high = score(
            baseline + random.normal(0, 0.3, 640).repeat(10), baseline, tries
        ).interval
        return not low < 0 < high

    assert 10 <= sum(any(differs() for _ in range(tries)) for _ in range(400)) <= 32


@pytest.mark.parametrize("loss", [math.nan, math.inf, 1e4])
def test_a_plan_that_overflows_is_last(loss):
    found = score(np.full(10, loss), np.ones(10))
    assert (found.perplexity, found.change, found.is_better) == (math.inf, math.inf, False)
