"""CUDA graphs that are split at the boundaries between passes, so that a replay can skip passes.

vLLM still captures each batch size once. A graph for each depth would multiply the time to start.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, ClassVar
from unittest import mock

import torch

from vllm_loop_plugin.base import patches
from vllm_loop_plugin.base.contracts import BrokenContractError

Work = Callable[[], Any]


class SplitGraph:
    """Stands in for `torch.cuda.CUDAGraph`. A replay alternates between graphs and boundaries."""

    _capturing: ClassVar["SplitGraph | None"] = None
    graph_class: ClassVar[type]  # PyTorch's
    control: ClassVar[Any]

    def __init__(self) -> None:
        self._graphs: list[Any] = []
        self._boundaries: list[Work] = []

    def capture_begin(self, *args: Any, **kwargs: Any) -> None:
        self._options = args, kwargs  # they name the memory pool, which all parts share
        self._graphs.append(self.graph_class())
        self._graphs[-1].capture_begin(*args, **kwargs)
        SplitGraph._capturing = self

    def capture_end(self) -> None:
        SplitGraph._capturing = None
        self._graphs[-1].capture_end()

    def replay(self) -> None:
        for index, graph in enumerate(self._graphs):
            if index:
                self._boundaries[index - 1]()
            if not self.control.is_skipping:
                graph.replay()

    def reset(self) -> None:
        for graph in self._graphs:
            graph.reset()

    @classmethod
    def is_capturing(cls) -> bool:
        is_other = cls._capturing is None and torch.cuda.is_initialized()
        if is_other and torch.cuda.is_current_stream_capturing():
            raise BrokenContractError("it captures a CUDA graph that the plugin cannot split")
        return cls._capturing is not None

    @classmethod
    def split(cls, boundary: Work) -> None:
        graph = cls._capturing
        assert graph is not None
        graph.capture_end()
        graph._boundaries.append(boundary)
        args, kwargs = graph._options
        graph.capture_begin(*args, **kwargs)


@contextlib.contextmanager
def splitting_graphs(control: Any) -> Iterator[None]:
    """Makes each graph that vLLM captures meanwhile, whole or piecewise, obey a `PassControl`."""
    from vllm.compilation.breakable_cudagraph import BreakableCUDAGraphCapture

    fields = {"graph_class": torch.cuda.CUDAGraph, "control": control}
    add_eager = BreakableCUDAGraphCapture.add_eager

    def add_skippable(capture: Any, work: Work) -> Any:
        return add_eager(capture, lambda: None if control.is_skipping else work())

    with (
        mock.patch.object(torch.cuda, "CUDAGraph", type("CUDAGraph", (SplitGraph,), fields)),
        mock.patch.object(BreakableCUDAGraphCapture, "add_eager", add_skippable),
    ):
        yield


def split_the_models_graphs() -> None:
    from vllm.v1.worker.gpu.cudagraph_utils import ModelCudaGraphManager

    def capture(upstream: Any, manager: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        control = getattr(model, "pass_control", None)
        with splitting_graphs(control) if control and control.is_on else contextlib.nullcontext():
            return upstream(manager, model, *args, **kwargs)

    patches.wrap(ModelCudaGraphManager, "capture", capture)
