"""Says at each start which tuned paths are on, in one line, and warns of each that is off."""

import weakref
from typing import Any

import torch
from torch import nn

from vllm_loop_plugin.base import compat

logger = compat.get_logger(__name__)


def first_reason(*obstacles: tuple[object, str]) -> str | None:
    """The reason of the first (condition, reason) whose condition holds."""
    return next((reason for holds, reason in obstacles if holds), None)


def warn_of_path_off(path: str, reason: str) -> None:
    logger.warning("Tuned path off: %s, because %s.", path, reason)


class TunedPaths:
    """The choices of one engine's worker. Get it with `tuned_paths`.

    Some choices depend on the weights, so the line waits until they are loaded. The plugin's models
    say when that is. For any other model, it is when the plugin's last quantized layer is ready.
    """

    def __init__(self) -> None:
        self._on: list[str] = []
        self._off: set[tuple[str, str]] = set()  # layers may be off for different reasons
        self._loading: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._is_logged = False

    def choose(self, path: str, why_not: str | None = None) -> bool:
        """Notes a path as on, unless there is a reason why not. Returns whether it is on."""
        if why_not is None and path not in self._on:
            self._on.append(path)
        elif why_not is not None and (path, why_not) not in self._off:
            self._off.add((path, why_not))
            warn_of_path_off(path, why_not)
        return why_not is None

    def wait_for(self, module: nn.Module) -> None:
        """Holds the line back until a layer is `ready`, or until a plugin model calls `log`."""
        self._loading.add(module)

    def ready(self, layer: nn.Module) -> None:
        self._loading.discard(layer)
        # vLLM moves a tower that it skips to the meta device, and never loads it.
        if all(p.is_meta for module in self._loading for p in module.parameters()):
            self.log()

    def log(self) -> None:
        """Once for each start, on the first rank."""
        is_first = not torch.distributed.is_initialized() or _is_first_rank()
        if is_first and not self._is_logged:
            off = {path for path, _ in self._off}
            on = (f"{path} (some layers)" if path in off else path for path in self._on)
            logger.info("Tuned paths on: %s.", ", ".join(on) or "none")
        self._is_logged = True


def _is_first_rank() -> bool:
    from vllm.distributed import get_world_group

    return get_world_group().is_first_rank


_engines: dict[int, TunedPaths] = {}


def tuned_paths(vllm_config: Any) -> TunedPaths:
    # vLLM copies its config for the parts of a model, but all copies share this object.
    engine = vllm_config.compilation_config
    if id(engine) not in _engines:
        _engines[id(engine)] = TunedPaths()
        weakref.finalize(engine, _engines.pop, id(engine))
    return _engines[id(engine)]
