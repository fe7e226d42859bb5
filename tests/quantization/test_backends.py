import pytest

from vllm_loop_plugin.quantization.backends import (
    Backend,
    Situation,
    choose_backend,
    choose_expert_backend,
)


@pytest.mark.parametrize(
    ("situation", "can_be_w4a4", "backend"),
    [
        (Situation(None), True, Backend.REFERENCE),
        (Situation(90), True, Backend.HOPPER),
        (Situation(90, batch_invariant=True), False, Backend.HUMMING),
        (Situation(90, linear_backend="humming"), False, Backend.HUMMING),
        (Situation(90, kernels="reference"), False, Backend.REFERENCE),
        (Situation(90, has_humming=False), False, Backend.REFERENCE),
        (Situation(90, is_16_bit=False), False, Backend.REFERENCE),
        (Situation(86), True, Backend.HUMMING),
        (Situation(89), False, Backend.HUMMING),
        (Situation(100), True, Backend.NATIVE),
        (Situation(120, linear_backend="cutlass"), True, Backend.NATIVE),
        (Situation(120), False, Backend.HUMMING),
        (Situation(120, linear_backend="humming"), True, Backend.HUMMING),
        (Situation(120, kernels="reference"), True, Backend.REFERENCE),
    ],
)
def test_choice(situation, can_be_w4a4, backend):
    assert choose_backend(situation, can_be_w4a4) is backend


@pytest.mark.parametrize(
    ("capability", "asked"), [(90, "marlin"), (120, "cutlass"), (None, "humming")]
)
def test_a_backend_that_cannot_be_honoured_is_refused(capability, asked):
    with pytest.raises(ValueError, match=f"--linear-backend is {asked}"):
        choose_backend(Situation(capability, linear_backend=asked), can_be_w4a4=False)


def test_marlin_is_refused_on_fp4_tensor_cores_too():
    with pytest.raises(ValueError, match="--linear-backend is marlin"):
        choose_backend(Situation(120, linear_backend="marlin"), can_be_w4a4=True)


@pytest.mark.parametrize(
    ("situation", "asked", "backend"),
    [
        (Situation(None), "auto", Backend.REFERENCE),
        (Situation(90), "auto", Backend.HOPPER),
        (Situation(90), "humming", Backend.HUMMING),
        (Situation(90), "marlin", Backend.MARLIN),
        (Situation(90, batch_invariant=True), "auto", Backend.HUMMING),
        (Situation(89), "auto", Backend.HUMMING),
        (Situation(89, has_humming=False), "auto", Backend.MARLIN),
    ],
)
def test_choice_for_experts(situation, asked, backend):
    assert choose_expert_backend(situation, asked) is backend


@pytest.mark.parametrize(
    ("situation", "asked"),
    [
        (Situation(90), "triton"),
        (Situation(None), "marlin"),
        (Situation(90, batch_invariant=True), "marlin"),
    ],
)
def test_an_expert_backend_that_cannot_be_honoured_is_refused(situation, asked):
    with pytest.raises(ValueError, match=f"--moe-backend is {asked}"):
        choose_expert_backend(situation, asked)
