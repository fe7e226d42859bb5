"""Connects a model's `PassControl` to vLLM's V2 model runner."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from typing_extensions import override

from vllm_loop_plugin.base.compat import Mixin, VllmConfig
from vllm_loop_plugin.base.contracts import BrokenContractError, require_overrides
from vllm_loop_plugin.loop.depth import LOOP_PASSES
from vllm_loop_plugin.loop.depth.control import BOUNDARY_OP, Drafted, PassControl
from vllm_loop_plugin.loop.depth.graphs import split_the_models_graphs


class DepthState(Mixin):
    """Precedes the model's `ModelState`, and begins each step with its requests' depths."""

    # Set by the loop's own draft. It takes vLLM's `InputBatch`.
    find_drafted: Callable[[Any], Drafted | None] | None = None

    def __init__(self, vllm_config: VllmConfig, model: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(vllm_config, model, *args, **kwargs)
        self._control: PassControl = model.pass_control
        self._control.allocate(self.max_num_tokens, self.device)
        self.depths = np.full(self.max_num_reqs, self._control.passes)  # by request index

    @override
    def add_request(self, req_index: int, new_req_data: Any) -> None:
        """vLLM also calls it when a preempted request resumes."""
        super().add_request(req_index, new_req_data)
        asked = (new_req_data.sampling_params.extra_args or {}).get(LOOP_PASSES)
        # The front end refuses other values. Raising here would stop the engine.
        is_valid = asked in range(1, self._control.passes)
        self.depths[req_index] = asked if is_valid else self._control.passes

    @override
    def prepare_inputs(self, input_batch: Any, req_states: Any) -> dict[str, Any]:
        self._control.begin(
            input_batch.num_tokens_after_padding,
            self.depths[input_batch.idx_mapping_np],
            input_batch.num_scheduled_tokens,
            drafted=self.find_drafted(input_batch) if self.find_drafted else None,
        )
        return super().prepare_inputs(input_batch, req_states)

    @override
    def prepare_dummy_inputs(self, num_reqs: int, num_tokens: int) -> dict[str, Any]:
        self._control.begin(num_tokens)
        return super().prepare_dummy_inputs(num_reqs, num_tokens)


@functools.cache
def _with_depth(state_class: type) -> type:
    combined = type(state_class.__name__, (DepthState, state_class), {"__module__": __name__})
    require_overrides(combined)
    return combined


def connect_to_the_runner(model: Any, vllm_config: VllmConfig) -> None:
    """Call it once the model is loaded, and has any state class of its own."""
    from vllm.v1.worker.gpu.model_states import resolve_model_state_cls

    control: PassControl = model.pass_control
    state_class = _with_depth(resolve_model_state_cls(vllm_config, model))
    model.get_model_state_cls = lambda: state_class
    compilation = vllm_config.compilation_config
    compilation.splitting_ops = [*(compilation.splitting_ops or ()), BOUNDARY_OP]
    split_the_models_graphs()

    def check_begun(*_: object) -> None:
        if not control.step.tokens:
            raise BrokenContractError("it ran a step without asking the model for its state")

    def end_first_step(*_: object) -> None:
        control.end_first_step()
        for hook in hooks:
            hook.remove()

    hooks = (
        model.register_forward_pre_hook(check_begun),
        model.register_forward_hook(end_first_step),
    )
