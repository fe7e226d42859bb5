"""Adds the plugin's source to the key of vLLM's torch.compile cache.

vLLM's key covers `additional_config`, but not the code that builds a model.
"""

import functools
import hashlib
from pathlib import Path

from vllm_loop_plugin.base.compat import VllmConfig
from vllm_loop_plugin.base.contracts import BrokenContractError

_KEY = "vllm_loop_plugin_build"


def add_to_compile_key(vllm_config: VllmConfig, choice: str = "") -> None:
    """Adds the plugin's build, and a `choice` that shapes the graph but is in no config."""
    if isinstance(vllm_config.additional_config, dict):
        parts = (vllm_config.additional_config.get(_KEY), plugin_build(), choice)
        digest = hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
        vllm_config.additional_config = vllm_config.additional_config | {_KEY: digest}


def require_config_hook(vllm_config: VllmConfig) -> None:
    """Proves that vLLM ran the model's config hook, which refuses flags and adds to the key."""
    settings = vllm_config.additional_config
    if isinstance(settings, dict) and _KEY not in settings:
        raise BrokenContractError("vLLM did not run the plugin's checks of the engine's settings")


@functools.cache
def plugin_build() -> str:
    """A digest of the source, since installs from Git share one version."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*")):
        digest.update(path.read_bytes() if path.suffix in (".py", ".cu", ".cuh") else b"")
    return digest.hexdigest()
