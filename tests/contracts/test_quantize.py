"""What `vllm-loop quantize` writes with this vLLM's libraries, as this vLLM loads it on a GPU."""

from unittest import mock

import pytest
import torch
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
    compressed_tensors_w4a4_nvfp4 as stock,
)
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import dequantize_to_dtype

from tests.contracts.models import loaded, serve_config
from tests.tools.quantize.test_nvfp4 import quantized


def matrices(folder):
    """Each linear layer's weight, and how many of them vLLM's own NVFP4 method holds."""
    found, count = {}, 0
    with loaded(serve_config(folder, "stock-qwen3")) as model:
        for name, layer in model.named_modules():
            if isinstance(getattr(layer, "scheme", None), stock.CompressedTensorsW4A4Fp4):
                assert layer.scheme.use_a16
                parts = (layer.weight, layer.weight_scale, layer.weight_global_scale)
                found[name] = dequantize_to_dtype(*parts, torch.bfloat16, swizzle=False)
                count += 1
            elif isinstance(layer, LinearBase):
                found[name] = layer.weight
    return found, count


@pytest.mark.parametrize("family", ["llama", "qwen3", "phi3", "gemma3", "qwen3_5"])
def test_vllms_own_method_reads_exactly_the_dense_twin(family, tmp_path):
    _, twin, out = quantized(family, tmp_path)
    with mock.patch.object(stock, "init_nvfp4_linear_kernel"):  # which would repack on the GPU
        got, count = matrices(out)
    assert count >= 8
    torch.testing.assert_close(got, matrices(twin)[0], rtol=0, atol=0)
