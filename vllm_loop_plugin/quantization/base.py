"""What the plugin's quantization configs share."""

from typing import Any

import torch
from typing_extensions import override
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from vllm_loop_plugin.base.contracts import require_overrides
from vllm_loop_plugin.base.registry import QUANTIZATION_METHODS
from vllm_loop_plugin.checkpoint.names import fused_parts
from vllm_loop_plugin.checkpoint.reader import Checkpoint
from vllm_loop_plugin.quantization.on_disk import ModulesOnDisk


class FourBitConfig(QuantizationConfig):
    """Chooses each layer's method by its names on disk. Defining a subclass registers it."""

    method_name: str
    _hf_config: Any = None

    def __init_subclass__(cls) -> None:
        register_quantization_config(cls.method_name)(cls)
        QUANTIZATION_METHODS.add(cls.method_name)

    def __init__(self) -> None:
        require_overrides(type(self))
        super().__init__()
        self._on_disk = ModulesOnDisk()

    @override
    def get_name(self) -> Any:
        return self.method_name

    @override
    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        self._hf_config = hf_config
        self._on_disk = ModulesOnDisk(Checkpoint(model_name, revision).tensors)

    @override
    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    @override
    def get_min_capability(cls) -> int:
        return 75

    @override
    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self._on_disk.add_mapper(hf_to_vllm_mapper)

    def _parts(self, prefix: str) -> list[str]:
        return fused_parts(prefix, self.packed_modules_mapping)
