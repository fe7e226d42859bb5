"""Ordinary AWQ layers on the kernels for Nunchaku's AWQ, which decode faster on Hopper."""

from typing import Any

from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQMarlinLinearMethod

from vllm_loop_plugin import compat
from vllm_loop_plugin.compile_key import add_to_compile_key
from vllm_loop_plugin.kernels.svdquant import layout
from vllm_loop_plugin.kernels.svdquant.linear import compile_kernels, svdquant_linear
from vllm_loop_plugin.kernels.svdquant.reference import INT4_GROUP, Weight, from_nibbles
from vllm_loop_plugin.quantization.backends import takes_over_awq
from vllm_loop_plugin.quantization.linear import current_situation

logger = compat.get_logger(__name__)


def _unpack(words: Tensor) -> Tensor:
    """int32 [rows, N / 8] -> int8 [N, rows]. A word has its four even outputs first."""
    nibbles = from_nibbles(words, is_signed=False)
    return nibbles.unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1).T


def read_awq(qweight: Tensor, qzeros: Tensor, scales: Tensor) -> Weight:
    """A zero point becomes an offset, and a group becomes several of the kernels' size."""
    parts = len(qweight) // len(scales) // INT4_GROUP
    zeros, scales = (each.repeat_interleave(parts, 1) for each in (_unpack(qzeros), scales.T))
    return Weight(_unpack(qweight), scales, offsets=-zeros * scales)


class AwqLinearMethod(LinearMethodBase):
    """One for each layer. vLLM's method makes and loads it, and runs it if ours cannot compile."""

    spreads = False  # as for `Fp4LinearMethod`

    def __init__(self, stock: Any) -> None:
        self._stock, self._runs_kernels = stock, True
        self._vllm_config = get_current_vllm_config()

    def create_weights(self, *args: Any, **kwargs: Any) -> None:
        self._stock.create_weights(*args, **kwargs)

    def process_weights_after_loading(self, layer: Any) -> None:
        weight = read_awq(layer.qweight.data, layer.qzeros.data, layer.scales.data)
        dtype, self._outputs = weight.scales.dtype, len(weight.codes)
        shape = layout.layer_of(weight, dtype, rounds=False)._replace(spreads=self.spreads)
        try:
            compile_kernels(shape, weight.codes.device, batch_invariant=False)
        except (ImportError, RuntimeError) as error:  # NVRTC may be missing
            logger.warning_once("AWQ layers stay on vLLM's kernels: %s.", str(error))
            add_to_compile_key(self._vllm_config, "stock AWQ")
            self._runs_kernels = False
            self._stock.process_weights_after_loading(layer)
            return
        packed = layout.pack(weight, dtype)
        # vLLM offloads a parameter, and finds a layer's device, by the name that it had.
        layer.qweight = nn.Parameter(packed.codes, requires_grad=False)
        layer.scales = nn.Parameter(packed.scales, requires_grad=False)
        del layer.qzeros
        logger.info_once("AWQ layers run on the plugin's kernels.")

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if not self._runs_kernels:
            return self._stock.apply(layer, x, bias)
        absent: Any = [None] * (len(layout.Packed._fields) - 2)  # factors, smoothing and branch
        flags = (False, False, False, self.spreads)
        arguments: Any = (layer.qweight, layer.scales, *absent, bias, *flags)
        return svdquant_linear(x, self._outputs, *arguments)


def take_over_awq_layers(model: nn.Module) -> None:
    """Before loading. Other layers, and all on other cards, keep their method."""
    if compat.reloads_directly():  # into parameters that packing would replace
        return
    for layer in model.modules():
        stock = getattr(layer, "quant_method", None)
        if isinstance(layer, LinearBase) and isinstance(stock, AutoAWQMarlinLinearMethod):
            config = stock.quant_config
            fits = config.zero_point and config.group_size % INT4_GROUP == 0
            if fits and takes_over_awq(current_situation("mixed_precision", layer.params_dtype)):
                layer.quant_method = AwqLinearMethod(stock)
