"""The plugin's own settings: `--additional-config '{"vllm_loop_plugin": {...}}'`."""

from dataclasses import dataclass
from typing import Any

from vllm.platforms import current_platform

from vllm_loop_plugin.checkpoint.fields import Fields

KEY = "vllm_loop_plugin"


@dataclass(frozen=True)
class Settings:
    kernels: str = "auto"
    svdquant_activation_bits: int = 16

    @classmethod
    def parse(cls, additional_config: object) -> "Settings":
        given = additional_config.get(KEY, {}) if isinstance(additional_config, dict) else {}
        fields = Fields(f"--additional-config {KEY}", given)
        fields.allow_only("kernels", "svdquant_activation_bits")
        return cls(
            fields.choice("kernels", ("auto", "reference"), cls.kernels),
            fields.choice("svdquant_activation_bits", (16, 4), cls.svdquant_activation_bits),
        )


def uses_gpu_kernels(vllm_config: Any) -> bool:
    kernels = Settings.parse(vllm_config.additional_config).kernels
    return kernels == "auto" and current_platform.is_cuda()
