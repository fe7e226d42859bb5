"""The verdict on a kernel, and how it is kept. The kernels here are made up, and need no GPU."""

import pytest
import torch

from vllm_loop_plugin.kernels.runtime import disk_cache, self_check
from vllm_loop_plugin.kernels.runtime.self_check import Case, KernelCrashedError
from vllm_loop_plugin.loop.fused.choice import guarded

DEVICE = torch.device("cpu")


@pytest.fixture(autouse=True)
def gpu_name(tmp_path, monkeypatch):
    """Each work returns its own time."""
    name = ["RTX 4090"]
    monkeypatch.setattr(disk_cache.envs, "VLLM_CACHE_ROOT", str(tmp_path))
    monkeypatch.setattr(self_check, "_verdicts", {})
    monkeypatch.setattr(self_check, "median_microseconds", lambda works, _: [w() for w in works])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name[0])
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: None)
    return name


def case(tokens, ours=1.0, rival=2.0, result=1.0):
    results = (torch.full((4,), result), torch.ones(4))
    return Case(tokens, lambda: results, lambda: ours, rival and (lambda: rival))


def failing(error):
    def cases():
        raise error

    return cases


def in_a_new_start(cases, key="shape"):
    self_check._verdicts.clear()
    return self_check.verdict("kernel", key, cases, DEVICE)


@pytest.mark.parametrize(
    ("cases", "most_tokens", "why_not"),
    [
        ([case(1), case(8), case(32)], 32, None),
        ([case(1), case(8, ours=3.0), case(32)], 1, None),
        ([case(1, rival=None)], 1, None),
        (
            [case(1, ours=30.0), case(8)],
            0,
            "at 1 tokens it takes 30 us on this GPU, and its rival 2",
        ),
        ([case(1), case(8, result=1.1)], 0, "at 8 tokens it is 0.1 from its reference"),
        ([case(1, result=torch.nan)], 0, "at 1 tokens it is nan from its reference"),
    ],
)
def test_a_kernel_is_kept_as_far_as_it_is_right_and_faster(cases, most_tokens, why_not):
    verdict = in_a_new_start(lambda: cases)
    assert (verdict.most_tokens, verdict.why_not) == (most_tokens, why_not)


@pytest.mark.parametrize("error", [RuntimeError("NVRTC failed"), OSError("No space left")])
def test_a_kernel_that_raises_is_left_out_of_this_start_only(error):
    verdict = in_a_new_start(failing(error))
    assert verdict.most_tokens == 0
    assert str(error) in verdict.why_not
    assert in_a_new_start(lambda: [case(8)]).most_tokens == 8


@pytest.mark.parametrize(("result", "most_tokens"), [(1.0, 1), (2.0, 0)])
def test_outputs_where_the_reference_overflows_do_not_count(result, most_tokens):
    results = torch.tensor([result, torch.nan]), torch.tensor([1.0, torch.inf])
    assert (
        in_a_new_start(lambda: [case(1)._replace(compare=lambda: results)]).most_tokens
        == most_tokens
    )


def test_a_verdict_is_kept_for_its_kernel_gpu_and_installation(gpu_name, monkeypatch):
    def most_tokens(now, key="shape"):
        return in_a_new_start(lambda: [case(now)], key).most_tokens

    assert [most_tokens(1), most_tokens(2), most_tokens(3, "other shape")] == [1, 1, 3]
    gpu_name[0] = "RTX 5090"
    assert most_tokens(4) == 4
    monkeypatch.setattr(self_check, "_installation", lambda: ["an upgrade"])
    assert [most_tokens(5), most_tokens(6)] == [5, 5]


def test_a_full_gpu_is_not_held_against_the_kernel():
    with pytest.raises(torch.OutOfMemoryError):
        in_a_new_start(failing(torch.OutOfMemoryError()))
    assert in_a_new_start(lambda: [case(8)]).most_tokens == 8


def test_after_a_crash_the_next_start_leaves_the_kernel_out(monkeypatch):
    with monkeypatch.context() as crashed:
        crashed.setattr(self_check, "is_usable", lambda _: False)
        with pytest.raises(KernelCrashedError, match=r"illegal instruction.*Start again"):
            guarded(in_a_new_start, failing(RuntimeError("illegal instruction")))
    assert "illegal instruction" in in_a_new_start(lambda: [case(8)]).why_not
