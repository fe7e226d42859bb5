import pytest

from vllm_loop_plugin.kernels.runtime.card import Card
from vllm_loop_plugin.quantization.backends import (
    Backend,
    KernelContext,
    choose_backend,
    choose_expert_backend,
)


@pytest.mark.parametrize(
    ("context", "can_be_w4a4", "backend"),
    [
        (KernelContext(Card(0)), True, Backend.REFERENCE),
        (KernelContext(Card(90)), True, Backend.PLUGIN),
        (KernelContext(Card(90), batch_invariant=True), False, Backend.HUMMING),
        (KernelContext(Card(90), linear_backend="humming"), False, Backend.HUMMING),
        (KernelContext(Card(90), kernels="reference"), False, Backend.REFERENCE),
        (KernelContext(Card(90), has_humming=False), False, Backend.REFERENCE),
        (KernelContext(Card(90), is_16_bit=False), False, Backend.REFERENCE),
        (KernelContext(Card(75)), False, Backend.HUMMING),
        (KernelContext(Card(86)), True, Backend.PLUGIN),
        (KernelContext(Card(100)), True, Backend.NATIVE),
        (KernelContext(Card(120), linear_backend="cutlass"), True, Backend.NATIVE),
        (KernelContext(Card(120)), False, Backend.PLUGIN),
        (KernelContext(Card(120), activations="fp8"), True, Backend.PLUGIN),
        (KernelContext(Card(120), activations="unquantized"), True, Backend.PLUGIN),
        (KernelContext(Card(120), linear_backend="humming"), True, Backend.HUMMING),
        (KernelContext(Card(120), kernels="reference"), True, Backend.REFERENCE),
    ],
)
def test_choice(context, can_be_w4a4, backend):
    assert choose_backend(context, can_be_w4a4=can_be_w4a4) is backend


@pytest.mark.parametrize(
    ("capability", "asked"), [(90, "marlin"), (120, "cutlass"), (0, "humming")]
)
def test_a_backend_that_cannot_be_honoured_is_refused(capability, asked):
    with pytest.raises(ValueError, match=f"--linear-backend is {asked}"):
        choose_backend(KernelContext(Card(capability), linear_backend=asked), can_be_w4a4=False)


def test_marlin_is_refused_on_fp4_tensor_cores_too():
    with pytest.raises(ValueError, match="--linear-backend is marlin"):
        choose_backend(KernelContext(Card(120), linear_backend="marlin"), can_be_w4a4=True)


@pytest.mark.parametrize(
    ("context", "asked", "backend"),
    [
        (KernelContext(Card(0)), "auto", Backend.REFERENCE),
        (KernelContext(Card(90)), "auto", Backend.PLUGIN),
        (KernelContext(Card(90)), "humming", Backend.HUMMING),
        (KernelContext(Card(90)), "marlin", Backend.MARLIN),
        (KernelContext(Card(90), batch_invariant=True), "auto", Backend.HUMMING),
        (KernelContext(Card(75)), "auto", Backend.HUMMING),
        (KernelContext(Card(89)), "auto", Backend.PLUGIN),
        (KernelContext(Card(89), has_humming=False), "auto", Backend.MARLIN),
    ],
)
def test_choice_for_experts(context, asked, backend):
    assert choose_expert_backend(context, asked) is backend


@pytest.mark.parametrize(
    ("context", "asked"),
    [
        (KernelContext(Card(90)), "triton"),
        (KernelContext(Card(0)), "marlin"),
        (KernelContext(Card(90), batch_invariant=True), "marlin"),
    ],
)
def test_an_expert_backend_that_cannot_be_honoured_is_refused(context, asked):
    with pytest.raises(ValueError, match=f"--moe-backend is {asked}"):
        choose_expert_backend(context, asked)
