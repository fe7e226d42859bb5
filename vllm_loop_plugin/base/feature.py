"""The interface between the plugin's table of features and each feature."""

from abc import ABC, abstractmethod
from typing import Any

from vllm_loop_plugin.base.compat import ModelConfig


class Feature(ABC):
    """Something that the plugin adds to vLLM. It registers, and fails, without the others.

    Every vLLM process imports a feature's module, so import vLLM's layers only inside methods.
    """

    fault: str | None = None  # why `register` failed, if it did

    @abstractmethod
    def register(self) -> None:
        """Adds the feature's models, configs or methods to vLLM's registries."""

    @abstractmethod
    def is_asked_for(self, model_config: ModelConfig) -> bool:
        """Whether a model needs the feature. If it does and there is a `fault`, the start stops."""

    def select(self, model_config: ModelConfig) -> None:  # noqa: B027
        """Edits the config of a model that needs the feature, before vLLM chooses a class."""

    def verify(self, model_config: ModelConfig) -> None:  # noqa: B027
        """Checks the finished config of every model, whether or not it needs the feature."""

    def kernel_checks(self, device: Any) -> list[Any]:
        """For `vllm-loop doctor`: a `self_check.Check` for each kernel that suits this GPU."""
        return []
