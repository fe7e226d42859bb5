"""Lets the speech benchmark's server start while its weights are still being made."""

import fcntl
from typing import Any

from vllm.utils.import_utils import resolve_obj_by_qualname

from tests.support.talker_engine import TALKER_ENGINE
from vllm_loop_plugin.speech.engine.engine_config import WORKER


class PatientWorker(resolve_obj_by_qualname(TALKER_ENGINE.get("worker_cls", WORKER))):
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        with open(f"{self.model_config.model}/config.json") as file:
            fcntl.flock(file, fcntl.LOCK_SH)  # the benchmark holds it until they are written
        super().load_model(*args, **kwargs)
