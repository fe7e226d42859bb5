"""SenseNova-Loop's `config.json`: Qwen3.5's, with `loop_settings` and `mhc` at the top level."""

from dataclasses import dataclass

from transformers import PreTrainedConfig, Qwen3_5Config

from vllm_loop_plugin.base.validation import Fields

MAX_SINKHORN_ROUNDS = 1000
ROUTER_KEYS = ("start", "end", "streams", "iterations", "fixed_identity", "pre_scale")
_LAYER_TYPES = ("full_attention", "linear_attention")


class SenseNovaLoopConfig(Qwen3_5Config):
    """Stands in for the checkpoint's remote code. It is checked after any overrides."""

    model_type = "sensenova_loop"


@dataclass(frozen=True)
class RouterSettings:
    """The `mhc` object: which stored layers have a routed residual, and its form."""

    layers: range
    streams: int
    iterations: int
    fixed_identity: bool
    pre_scale: float

    @property
    def rows(self) -> int:
        """Read gates, write gates and the mixing matrix."""
        return 2 * self.streams + (0 if self.fixed_identity else self.streams**2)

    @classmethod
    def of(cls, config: PreTrainedConfig) -> "RouterSettings | None":
        """None for a plain loop. `config.loop_settings` must have been checked."""
        if getattr(config, "mhc", None) is None:
            return None
        fields = Fields("mhc", config.mhc)
        fields.allow_only(*ROUTER_KEYS)
        layers = fields.layer_range(config.text_config.num_hidden_layers)
        start, end = config.loop_settings["start"], config.loop_settings["end"]
        if layers.start < start < layers.stop or layers.start < end < layers.stop:
            raise ValueError(
                f"mhc.start and mhc.end are {layers.start} and {layers.stop}, which cross a border "
                f"of the loop (loop_settings.start {start}, end {end}). Routed layers must lie "
                "wholly before, inside or after the loop: change one of the two ranges."
            )
        return cls(
            layers=layers,
            streams=fields.choice("streams", (2, 4)),
            iterations=fields.integer("iterations", 1, MAX_SINKHORN_ROUNDS),
            fixed_identity=fields.choice("fixed_identity", (True, False)),
            pre_scale=fields.positive_number("pre_scale", default=1.0),
        )


def embedding_group_size(config: PreTrainedConfig) -> int:
    """The columns that share a scale where the embedding is INT4, and otherwise 0."""
    quantization = getattr(config, "quantization_config", None)
    if not isinstance(quantization, dict) or quantization.get("embedding") is None:
        return 0
    fields = Fields("quantization_config.embedding", quantization["embedding"])
    fields.allow_only("bits", "group_size", "layout", "zero_point")
    for key, only in {"bits": 4, "layout": "row_major", "zero_point": True}.items():
        fields.choice(key, (only,))
    hidden = config.text_config.hidden_size
    return fields.choice("group_size", [size for size in (32, 64, 128, 256) if hidden % size == 0])


def check_layer_types(text_config: PreTrainedConfig) -> None:
    kinds, count = text_config.layer_types, text_config.num_hidden_layers
    fields = Fields("text_config", {"layer_types": kinds})
    if not isinstance(kinds, list) or len(kinds) != count:
        fields.refuse("layer_types", f"Give one entry for each of the {count} stored layers.")
    for index, kind in enumerate(kinds):
        entry = f"layer_types[{index}]"
        Fields("text_config", {entry: kind}).choice(entry, _LAYER_TYPES)
    if "full_attention" not in kinds:
        fields.refuse("layer_types", "At least one layer must be 'full_attention'.")
