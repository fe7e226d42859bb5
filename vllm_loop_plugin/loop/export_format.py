"""The config.json of a looped export. Only a process that has the plugin can open it.

It is a stored format: docs/export.md describes it, and tests/data/export pins each version.
"""

from typing import Any

from transformers import PreTrainedConfig
from typing_extensions import override

from vllm_loop_plugin.base import patches
from vllm_loop_plugin.base.compat import ModelConfig
from vllm_loop_plugin.base.feature import Feature
from vllm_loop_plugin.base.validation import invalid, is_integer, json_object
from vllm_loop_plugin.loop import LOOPED

VERSION = 1
# No library knows this type, so each refuses it, in a message that shows what to install.
MODEL_TYPE = "vllm-loop-plugin"
_RECORD = "loop_export"
# A library finds the unlooped class by any one of these keys. The record holds them under other
# names, since transformers takes any object with a matching `model_type` for the config itself.
_HIDDEN = {key: f"base_{key}" for key in ("model_type", "architectures", "auto_map")}
# A class such as LlamaForCausalLM ignores the type. But it reads the name of its weight file from
# this key, and refuses a name that is no safetensors file's. vLLM does not read the key.
_WEIGHT_FILE = "transformers_weights"
_NOTICE = (
    "this model is looped, and transformers would run it wrongly. Serve it in vLLM with "
    "vllm-loop-plugin, or convert it with `vllm-loop export --expand`."
)


def export_config(config: dict[str, Any], loop_settings: dict[str, Any]) -> dict[str, Any]:
    """The export's config.json, from an ordinary model's or from another export's."""
    plain = without_loop(config)
    record = {hidden: plain.pop(key) for key, hidden in _HIDDEN.items() if key in plain}
    guard = {_WEIGHT_FILE: _NOTICE}
    # A class for one part of a multimodal model reads only that part's config.
    parts = {key: part | guard for key, part in plain.items() if _is_config(key, part)}
    return {
        "model_type": MODEL_TYPE,
        "architectures": [LOOPED],
        **guard,
        "loop_settings": loop_settings,
        _RECORD: {"version": VERSION, **record},
        **plain | parts,
    }


def opened(config: Any) -> Any:
    """Turns an export's config.json into an ordinary looped model's. Any other is left as it is.

    The result still keeps transformers from loading the weights.
    """
    if not (isinstance(config, dict) and config.get("model_type") == MODEL_TYPE):
        return config
    record = json_object(f"{_RECORD} in config.json", config.get(_RECORD))
    version, model_type = record.get("version"), record.get(_HIDDEN["model_type"])
    if is_integer(version) and version != VERSION:
        remedy = f"This release reads exports of version {VERSION}. Upgrade vllm-loop-plugin."
        raise invalid(f"{_RECORD}.version", version, remedy)
    names = record.get(_HIDDEN["architectures"]) or []
    if not (is_integer(version) and isinstance(model_type, str) and isinstance(names, list)):
        raise invalid(_RECORD, record, "It is damaged. Download or export the model again.")
    restored = {key: record[hidden] for key, hidden in _HIDDEN.items() if hidden in record}
    others = {key: value for key, value in config.items() if key != _RECORD}
    return others | restored | {"architectures": [*names, LOOPED]}


def is_export(config: PreTrainedConfig) -> bool:
    """For a config that was built from an `opened` one."""
    return MODEL_TYPE in str(getattr(config, _WEIGHT_FILE, None))


def without_loop(config: dict[str, Any]) -> dict[str, Any]:
    """The config.json of the stored layers alone, with no plan and no guard."""
    plain = {}
    for key, value in opened(config).items():
        if key == "architectures" and isinstance(value, list):
            value = [name for name in value if name != LOOPED]
        elif _is_config(key, value):
            value = {inner: each for inner, each in value.items() if inner != _WEIGHT_FILE}
        if key not in ("loop_settings", _WEIGHT_FILE):
            plain[key] = value
    return plain


def _is_config(key: str, value: object) -> bool:
    return isinstance(value, dict) and (key == "text_config" or "model_type" in value)


class Exports(Feature):
    """Opens an export where transformers reads config.json.

    vLLM, the tokenizer and the processor each read the file, and choose by its `model_type`. A
    registered config class would come too late for vLLM's adapters and for remote code.
    """

    @override
    def register(self) -> None:
        def read(upstream: Any, *args: Any, **kwargs: Any) -> Any:
            return opened(upstream(*args, **kwargs))

        patches.wrap(PreTrainedConfig, "_dict_from_json_file", read)

    @override
    def is_asked_for(self, model_config: ModelConfig) -> bool:
        return False  # If registering fails, transformers refuses the type before this is asked.
