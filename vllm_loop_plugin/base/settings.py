"""The plugin's own settings: `--additional-config '{"vllm_loop_plugin": {...}}'`."""

from typing import Literal

from vllm_loop_plugin.base.validation import StrictModel

KEY = "vllm_loop_plugin"


class Settings(StrictModel):
    kernels: Literal["auto", "reference"] = "auto"
    activations: Literal["auto", "fp8", "unquantized"] = "auto"  # of FP4 layers
    svdquant_activation_bits: Literal[16, 4] = 16

    @classmethod
    def of(cls, additional_config: object) -> "Settings":
        given = additional_config.get(KEY, {}) if isinstance(additional_config, dict) else {}
        return cls.parse(f"--additional-config {KEY}", given)
