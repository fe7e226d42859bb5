"""The engine of a sweep, as its front end sees it."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from vllm import SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.engine.llm_engine import LLMEngine

from vllm_loop_plugin.tools.sweep.repeats import Repeat
from vllm_loop_plugin.tools.sweep.sequences import Window
from vllm_loop_plugin.tools.sweep.worker import prompt_of


class Engine:
    def __init__(self, engine: LLMEngine) -> None:
        self._engine = engine

    def _call(self, method: str, *args: Any) -> Any:
        result, refusal = self._engine.collective_rpc("sweep", args=(method, *args))[0]
        if refusal:
            raise ValueError(refusal)
        return result

    def check(self, widest: list[Repeat]) -> None:
        self._call("check", widest)

    def load(self, batch: list[Window]) -> None:
        """Makes this the batch that `losses` scores."""
        self._call("record")
        params = SamplingParams(max_tokens=1, temperature=0, detokenize=False)
        for number, window in enumerate(batch):
            prompt = {"type": "token", "prompt_token_ids": prompt_of(window)}
            self._engine.add_request(str(number), prompt, params)
        while self._engine.has_unfinished_requests():
            self._engine.step()
        self._call("take_batch", batch)

    def losses(self, repeat: Repeat) -> list[float]:
        return self._call("losses", repeat)


@contextlib.contextmanager
def running_engine(args: EngineArgs) -> Iterator[Engine]:
    # With the scheduler in this process, all of a batch has arrived before its step begins.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    engine = LLMEngine.from_engine_args(args)
    try:
        yield Engine(engine)
    finally:
        engine.engine_core.shutdown()
