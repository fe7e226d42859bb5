"""What a model may ask of a linear method that has one of the plugin's few-token kernels."""

from typing import Any

from torch import Tensor

from vllm_loop_plugin.base.compat import Mixin


class FewTokenMethod(Mixin):
    """A mixin for vLLM's linear methods. Its answers hold once the weights are loaded."""

    one_block_per_sm = False  # a model may set it before loading; see `kernels/w4/schedule.py`
    few_tokens = 0  # the most that run on the few-token kernel; 0 if the layer fell back

    @property
    def gated_tokens(self) -> int:
        """The most that `apply_gated` takes."""
        return self.few_tokens

    def prepare_gate(self, layer: Any) -> bool:
        """Compiles what `apply_gated` launches. Returns False if the layer has no such kernel."""
        raise NotImplementedError

    def apply_gated(self, layer: Any, x: Tensor) -> Tensor:
        """A `gate_up_proj` with no bias, and SiLU and multiply."""
        raise NotImplementedError


def few_tokens_of(layer: Any) -> int:
    """0 for a layer on any other method, and for one that LoRA has wrapped."""
    method = vars(layer).get("quant_method")
    return method.few_tokens if isinstance(method, FewTokenMethod) else 0
