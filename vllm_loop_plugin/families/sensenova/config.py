"""SenseNova-Loop's `config.json`: Qwen3.5's, with `loop_settings` and `mhc` at the top level."""

from typing import Any, Literal

from pydantic import Field, field_validator
from transformers import PreTrainedConfig, Qwen3_5Config

from vllm_loop_plugin.base.validation import StrictModel, invalid, is_integer, json_object
from vllm_loop_plugin.loop.config_json import with_stored_keys
from vllm_loop_plugin.loop.plan import RANGE_KEYS, LayerRange, RepeatedRange

MAX_SINKHORN_ROUNDS = 1000


class SenseNovaLoopConfig(Qwen3_5Config):
    """Replaces the checkpoint's remote code. Its fields are checked after any overrides."""

    model_type = "sensenova_loop"


class LoopSettings(RepeatedRange):
    """`loop_settings`, with the keys that the publisher's training code leaves in it."""

    counts: Any = None
    probabilities: Any = None
    use_gate: Any = None
    scale: Any = 1

    @field_validator("counts")
    @classmethod
    def _repeats_eval_count(cls, counts: Any, info: Any) -> Any:
        passes = info.data.get("eval_count")
        if counts != [passes] or not is_integer(counts[0]):
            raise ValueError(f"Set it to [{passes}], as eval_count is {passes}, or remove it")
        return counts

    @field_validator("use_gate")
    @classmethod
    def _is_off(cls, use_gate: object) -> None:
        if use_gate not in (None, False):
            raise ValueError("No inference code has a gated loop. Use a checkpoint without one")

    @field_validator("scale")
    @classmethod
    def _is_one(cls, scale: object) -> None:
        if scale != 1:
            raise ValueError("SenseNova-Loop's routers set the size of each update. Remove it")

    @classmethod
    def complete(cls, config: PreTrainedConfig, stored: object) -> dict[str, int]:
        """Returns `start`, `end` and `eval_count`, from the overrides or else from the file."""
        given = json_object("loop_settings", getattr(config, "loop_settings", None))
        # The file may hold further keys from training. Only an override can be called misspelt.
        extra = set(stored) - set(cls.model_fields) if isinstance(stored, dict) else ()
        given = {key: value for key, value in given.items() if key not in extra}
        given = with_stored_keys(given, stored, (*RANGE_KEYS, "use_gate"))
        settings = cls.parse(
            "loop_settings", given, num_layers=config.text_config.num_hidden_layers
        )
        return settings.model_dump(include=set(RepeatedRange.model_fields))


class RouterSettings(LayerRange):
    """The `mhc` object: which stored layers have a routed residual, and its form."""

    streams: int = Field(ge=2, le=4, multiple_of=2, description="2 or 4")
    iterations: int = Field(
        ge=1, le=MAX_SINKHORN_ROUNDS, description=f"an integer from 1 to {MAX_SINKHORN_ROUNDS}"
    )
    fixed_identity: bool = Field(description="true or false")
    pre_scale: float = Field(1.0, gt=0, description="a finite number above 0")

    @property
    def rows(self) -> int:
        """A router's number of logits: read gates, write gates and the mixing matrix."""
        return 2 * self.streams + (0 if self.fixed_identity else self.streams**2)

    @classmethod
    def of(cls, config: PreTrainedConfig) -> "RouterSettings | None":
        """None for a loop without routers. `config.loop_settings` must have been checked."""
        if getattr(config, "mhc", None) is None:
            return None
        routers = cls.parse("mhc", config.mhc, num_layers=config.text_config.num_hidden_layers)
        start, end = config.loop_settings["start"], config.loop_settings["end"]
        if routers.start < start < routers.end or routers.start < end < routers.end:
            raise ValueError(
                f"mhc.start and mhc.end are {routers.start} and {routers.end}, which cross a "
                f"border of the loop (loop_settings.start {start}, end {end}). Routed layers must "
                "lie wholly before, inside or after the loop: change one of the two ranges."
            )
        return routers


class _Int4Embedding(StrictModel):
    bits: Literal[4]
    layout: Literal["row_major"]
    zero_point: Literal[True]
    group_size: int

    @field_validator("group_size")
    @classmethod
    def _divides_a_row(cls, group_size: int, info: Any) -> int:
        sizes = [size for size in (32, 64, 128, 256) if info.context["hidden_size"] % size == 0]
        if group_size not in sizes:
            raise ValueError(f"Set it to {' or '.join(map(str, sizes))}")
        return group_size


def embedding_group_size(config: PreTrainedConfig) -> int:
    """The number of columns that share a scale in an INT4 embedding, or 0 for any other."""
    quantization = getattr(config, "quantization_config", None)
    if not isinstance(quantization, dict) or quantization.get("embedding") is None:
        return 0
    name, hidden = "quantization_config.embedding", config.text_config.hidden_size
    return _Int4Embedding.parse(name, quantization["embedding"], hidden_size=hidden).group_size


def check_layer_types(text_config: PreTrainedConfig) -> None:
    name, kinds = "text_config.layer_types", text_config.layer_types
    count = text_config.num_hidden_layers
    if not isinstance(kinds, list) or len(kinds) != count:
        raise invalid(name, kinds, f"Give one entry for each of the {count} stored layers.")
    for index, kind in enumerate(kinds):
        if kind not in ("full_attention", "linear_attention"):
            remedy = "Set it to 'full_attention' or 'linear_attention'."
            raise invalid(f"{name}[{index}]", kind, remedy)
    if "full_attention" not in kinds:
        raise invalid(name, kinds, "At least one layer must be 'full_attention'.")
