"""A worker whose plugin believes in an RTX 4090."""

import contextlib

from vllm.v1.worker.gpu_worker import Worker

from tests.support import other_cards


class AdaWorker(Worker):
    def load_model(self, *args, **kwargs):
        self._pretence = contextlib.ExitStack()
        self._pretence.enter_context(other_cards.as_card("RTX 4090"))
        self._pretence.enter_context(other_cards.always_faster())
        return super().load_model(*args, **kwargs)
