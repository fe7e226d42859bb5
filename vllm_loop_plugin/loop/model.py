"""Turns one of vLLM's model classes into a looped one."""

import inspect
from typing import Any

from typing_extensions import override
from vllm.config import VllmConfig
from vllm.model_executor.models.utils import PPMissingLayer

from vllm_loop_plugin.base.compat import Mixin
from vllm_loop_plugin.base.compile_key import require_config_hook
from vllm_loop_plugin.base.contracts import require_overrides
from vllm_loop_plugin.checkpoint.audit import TensorAudit
from vllm_loop_plugin.checkpoint.first_load import prepare_engine
from vllm_loop_plugin.checkpoint.headers import Weights
from vllm_loop_plugin.loop.decoder import LayerList
from vllm_loop_plugin.loop.depth.control import PassControl
from vllm_loop_plugin.loop.depth.support import why_no_depth
from vllm_loop_plugin.loop.depth.visits import add_boundaries
from vllm_loop_plugin.loop.depth.worker import connect_to_the_runner
from vllm_loop_plugin.loop.draft import METHOD, method_of
from vllm_loop_plugin.loop.family import selected_family
from vllm_loop_plugin.loop.obstacles import refuse_obstacles
from vllm_loop_plugin.loop.proof import check_visits_on_first_pass
from vllm_loop_plugin.loop.replayssm import plan_in_first_visits
from vllm_loop_plugin.loop.scaling import scale_updates
from vllm_loop_plugin.loop.skipping import drop_skipped_layers
from vllm_loop_plugin.loop.stages import own_stage
from vllm_loop_plugin.loop.visits import PassBoundary, apply_plan, share_cache_scales, visits_in


class LoopedModel(Mixin):
    """A mixin that precedes an upstream class, and reuses its forward and its weight loading."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        require_config_hook(vllm_config)
        self._paths = prepare_engine(vllm_config)
        self._paths.wait_for(self)
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        require_overrides(type(self))
        self._engine_config, self._is_loaded = vllm_config, False
        config = vllm_config.model_config.hf_config
        self.family = selected_family(config)
        plan = self.plan = self.family.plan(config)
        place = self.layer_list = self._find_layers()
        decoder = place.decoder
        if any(inspect.isfunction(vars(layer).get("forward")) for layer in place.layers):
            raise ValueError(
                "Weight offloading without unified addressing would make all visits of a layer "
                "share one cache. Remove --cpu-offload-gb, or unset "
                "VLLM_WEIGHT_OFFLOADING_DISABLE_UVA."
            )
        self.adapt_stored_layers(decoder, vllm_config)
        compilation = vllm_config.compilation_config
        modules = self.named_modules()
        other_stages = [f"{name}." for name, m in modules if isinstance(m, PPMissingLayer)]
        stored, stage = place.layers, own_stage(plan.num_stored)
        self._stage = stage
        caches = apply_plan(place, plan, compilation, self.between_passes(decoder), stage)
        drop_skipped_layers(self, stored, plan, compilation)
        check_visits_on_first_pass(self, caches, compilation)
        if vllm_config.cache_config.use_replayssm:
            plan_in_first_visits(self, caches, compilation.static_forward_context)

        loop = plan.within(stage).loop
        passes = loop.passes if loop else 1
        self.pass_control = PassControl(
            passes,
            is_on=passes > 1 and not why_no_depth(vllm_config),
            has_draft=method_of(vllm_config.speculative_config) == METHOD,
        )

        path = next(name for name, module in self.named_modules() if module is decoder)
        # A checkpoint may hold the layers of an MTP draft, numbered after the model's own.
        drafts = getattr(config.get_text_config(), "num_nextn_predict_layers", None) or 0
        skipped = (*plan.skipped, *range(plan.num_stored, plan.num_stored + drafts))
        parts = (*self.family.unused_modules, *(f"{place.attribute}.{i}" for i in skipped))
        unused = (*other_stages, *(f"{path}.{name}." for name in parts))
        mapper = getattr(self, "hf_to_vllm_mapper", None)
        meanings = self.family.unexpected_tensors
        self._audit = TensorAudit(self, vllm_config, mapper, f"{path}.", unused, meanings)

    def _find_layers(self) -> LayerList:
        return LayerList(self._decoder())

    def _decoder(self) -> Any:
        language_model: Any = getattr(self, "language_model", self)
        return language_model.model

    def adapt_stored_layers(self, decoder: Any, vllm_config: VllmConfig) -> None:
        """Override this to change `decoder.layers` before they are repeated."""

    def between_passes(self, decoder: Any) -> PassBoundary | None:
        """Override this to say what the plan's `Between` steps compute."""
        return None

    def mark_passes(self) -> None:
        """Override this if the model calls `pass_control.boundary` itself."""
        plan = self.plan.within(self._stage)
        add_boundaries(
            list(self.layer_list.layers)[: len(plan.steps)],
            plan,
            has_draft=self.pass_control.has_draft,
        )

    def can_resume_after(self, passes: int) -> bool:
        """Whether verification can start from the hidden states after so many draft passes."""
        return True

    def choose_kernels(self, vllm_config: VllmConfig) -> None:
        """Override this to move the loaded layers to other kernels. A reload keeps the choice."""

    @override
    def load_weights(self, weights: Weights) -> set[str]:
        self.layer_list.layers.is_loading = True
        try:
            return self._audit.load(super().load_weights, weights)
        finally:
            self.layer_list.layers.is_loading = False

    def process_weights_after_loading(self) -> None:
        if not self._is_loaded:
            config = self._engine_config
            self.choose_kernels(config)
            if self.pass_control.is_on:
                self.mark_passes()
                connect_to_the_runner(self, config)
        self._is_loaded = True
        if upstream_hook := getattr(super(), "process_weights_after_loading", None):
            upstream_hook()
        share_cache_scales(self.layer_list.layers, self.plan.within(self._stage))
        self._paths.log()


class LoopedOrdinaryModel(LoopedModel):
    """For any upstream class. It assumes no names, and refuses a model that it cannot loop."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        has_lora = vllm_config.lora_config is not None
        for visit, module in visits_in(self.layer_list.layers, self.plan.within(self._stage)):
            if visit.scale != 1:
                scale_updates(module, self.layer_call, visit.scale, has_lora=has_lora)

    def _find_layers(self) -> LayerList:
        return LayerList.find(self, self.plan.num_stored)

    def _decoder(self) -> Any:
        return self.layer_list.decoder

    def adapt_stored_layers(self, decoder: Any, vllm_config: VllmConfig) -> None:
        self.layer_call = refuse_obstacles(self, self.layer_list, vllm_config)
