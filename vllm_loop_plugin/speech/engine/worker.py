"""The Talker's worker and loader, for the hooks that vLLM does not give a model state."""

import time
from collections.abc import Iterator
from typing import Any

import torch
from typing_extensions import override
from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader
from vllm.v1.worker.gpu_worker import Worker

from vllm_loop_plugin.base.compat import Mixin
from vllm_loop_plugin.base.contracts import require_overrides
from vllm_loop_plugin.speech import TALKER_CONFIG_FORMAT
from vllm_loop_plugin.speech.engine.engine_config import WHY_WEIGHTS_ARE_FIXED
from vllm_loop_plugin.speech.utterance import RejectTextRequests
from vllm_loop_plugin.speech.weights import read_part, talker_name

# Code2Wav runs in the front-end process, which vLLM's memory budget does not include.
_CODE2WAV_BYTES = 4 << 30


@register_model_loader(TALKER_CONFIG_FORMAT)
class TalkerLoader(DefaultModelLoader):
    """Reads only the Talker's shards. vLLM's loader would also download the Thinker's 63 GB."""

    @override
    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, torch.Tensor]]:
        self.counter_before_loading_weights = time.perf_counter()
        return read_part(model_config, self.load_config, talker_name)


class TalkerWorkerMixin(Mixin):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        require_overrides(type(self), TalkerLoader, RejectTextRequests)
        super().__init__(*args, **kwargs)

    @override
    def execute_model(self, scheduler_output: Any) -> Any:
        # vLLM calls `remove_request` for both preempted and finished requests. Only the scheduler's
        # output tells them apart, which the model state needs to keep a preempted request's codes.
        self.model_runner.model_state.before_step(
            scheduler_output.preempted_req_ids or (), scheduler_output.finished_req_ids
        )
        return super().execute_model(scheduler_output)

    @override
    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        raise ValueError(f"The Talker cannot reload: {WHY_WEIGHTS_ARE_FIXED}. Start a new engine.")

    def take_trace(self, name: str) -> bytes:
        return self.model_runner.model_state.traces.take(name)


class TalkerWorker(TalkerWorkerMixin, Worker):
    @override
    def determine_available_memory(self) -> int:
        # Cap the budget here: vLLM recomputes it earlier if it falls back to a fixed-size KV cache.
        available = self.init_snapshot.free_memory - _CODE2WAV_BYTES
        self.requested_memory: int = min(self.requested_memory, available)
        return super().determine_available_memory()

    @override
    def compile_or_warm_up_model(self) -> Any:
        self.get_model().talker.model.warm_up_experts()
        return super().compile_or_warm_up_model()
