import pytest
import torch

from tests.support import DEVICE, HAS_GPU
from tests.support import quantize as q
from vllm_loop_plugin.families.sensenova.kernels.int4_embedding import fused, reference


@pytest.mark.parametrize("kernel", [reference, fused], ids=["reference", "fused"])
@pytest.mark.parametrize("hidden", [128, 1152, 4096])
@pytest.mark.smoke
def test_rows_are_exact(kernel, hidden):
    stored, values = q.awq_embedding(torch.randn(50, hidden, device=DEVICE))
    ids = torch.randint(50, (2, 7), device=DEVICE)[:, 1:]
    dtype = torch.bfloat16 if HAS_GPU else torch.float32  # Triton's interpreter rounds otherwise
    assert torch.equal(kernel.int4_embedding(ids, *stored.values(), dtype), values[ids].to(dtype))
