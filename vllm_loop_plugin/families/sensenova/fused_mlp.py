"""vLLM's MLP, with SiLU and multiply in the epilogue of `gate_up_proj` where a kernel has it."""

from typing import Any

from torch import Tensor
from typing_extensions import override
from vllm.model_executor.models.qwen3_moe import Qwen3MoeMLP


class FusedMLP(Qwen3MoeMLP):
    """A loaded MLP is turned into this class, once its method has prepared the gate."""

    @override
    def forward(self, x: Any) -> Tensor:
        gate_up = self.gate_up_proj
        if not 0 < len(x) <= gate_up.quant_method.gated_tokens:
            return super().forward(x)
        return self.down_proj(gate_up.quant_method.apply_gated(gate_up, x))[0]
