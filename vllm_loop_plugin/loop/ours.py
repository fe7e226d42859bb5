"""Which models the plugin answers for. It changes nothing about any other."""

from typing import TYPE_CHECKING

from vllm_loop_plugin.loop.family import ARCHITECTURES, MINICPM3, MTP
from vllm_loop_plugin.quantization.registry import METHODS
from vllm_loop_plugin.speech.config import TALKER

if TYPE_CHECKING:
    from vllm.config import ModelConfig


def is_ours(model_config: "ModelConfig") -> bool:
    """A model that runs on a class or a quantization method of the plugin, once it is resolved."""
    classes = (*ARCHITECTURES, MINICPM3, MTP, TALKER)
    return model_config.architecture in classes or model_config.quantization in METHODS
