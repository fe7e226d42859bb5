"""The plugin's own settings: `--additional-config '{"vllm_loop_plugin": {...}}'`."""

from dataclasses import dataclass

from vllm_loop_plugin.checkpoint.fields import Fields

KEY = "vllm_loop_plugin"


@dataclass(frozen=True)
class Settings:
    kernels: str = "auto"

    @classmethod
    def parse(cls, additional_config: object) -> "Settings":
        given = additional_config.get(KEY, {}) if isinstance(additional_config, dict) else {}
        fields = Fields(f"--additional-config {KEY}", given)
        fields.allow_only("kernels")
        return cls(kernels=fields.choice("kernels", ("auto", "reference"), default=cls.kernels))
