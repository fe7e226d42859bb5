"""What turns one of vLLM's models into a looped one."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from vllm.config import VllmConfig

from vllm_loop_plugin.loop.visits import apply_plan
from vllm_loop_plugin.models.audit import TensorAudit
from vllm_loop_plugin.models.loop_config import plan_of

if TYPE_CHECKING:
    _StockModel = Any
else:
    _StockModel = object


class LoopedModel(_StockModel):
    """Goes before a stock class, whose forward and weight loading stay as they are."""

    # Modules of the decoder that checkpoints carry and inference never reads.
    unused_modules: tuple[str, ...] = ()

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        language_model: Any = getattr(self, "language_model", self)
        decoder = language_model.model
        if any("forward" in vars(layer) for layer in decoder.layers):
            raise ValueError(
                "Weight offloading without unified addressing would make all visits of a layer "
                "share one cache. Remove --cpu-offload-gb, or unset "
                "VLLM_WEIGHT_OFFLOADING_DISABLE_UVA."
            )
        self.adapt_stored_layers(decoder, vllm_config)
        plan = plan_of(vllm_config.model_config.hf_config)
        apply_plan(decoder, plan, vllm_config.compilation_config)

        path = next(name for name, module in self.named_modules() if module is decoder)
        skipped = (f"layers.{i}" for i in range(plan.num_stored) if i not in plan.visits)
        unused = (f"{path}.{name}." for name in (*self.unused_modules, *skipped))
        mapper = getattr(self, "hf_to_vllm_mapper", None)
        self._audit = TensorAudit(self, vllm_config, mapper, f"{path}.", unused)
        self._audit.check_files(vllm_config)

    def adapt_stored_layers(self, decoder: Any, vllm_config: VllmConfig) -> None:
        """Change `decoder.layers` before they are repeated."""

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> set[str]:
        return self._audit.load(super().load_weights, weights)
