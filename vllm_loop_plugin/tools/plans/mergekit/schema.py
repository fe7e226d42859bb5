"""The keys of a mergekit YAML that bear on a self-merge. Each has one shape after validation."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from vllm_loop_plugin.loop.plan import MAX_SCALE, MAX_VISITS

MAX_FILTERS = 100


def _model_name(given: Any) -> Any:
    """As `path@revision+lora`, which a YAML may also spell out as a mapping."""
    if not isinstance(given, dict):
        return given
    if "path" in given:
        return "@".join(str(given[key]) for key in ("path", "revision") if given.get(key))
    if not given.get("model") or given.get("override_architecture"):
        raise ValueError("Set it to the name of a model, without override_architecture")
    return "+".join(str(_model_name(given[key])) for key in ("model", "lora") if given.get(key))


def _listed(given: Any) -> Any:
    return given if isinstance(given, list) else [given]


def _rules(given: Any) -> Any:
    """A bare number or gradient is a rule without a filter."""
    has_rules = any(isinstance(each, dict) for each in _listed(given))
    return _listed(given) if has_rules else [{"value": given}]


class _Closed(BaseModel):
    """A key that mergekit would ignore here is most likely a misplaced scale, so it is refused."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Rule(_Closed):
    """The scale of the tensors whose names contain `filter`."""

    filter: str | None = None
    value: Annotated[
        list[Annotated[float, Field(ge=0, le=MAX_SCALE)]],
        Field(min_length=1),
        BeforeValidator(_listed),
    ]

    def matches(self, tensor: str) -> bool:
        return self.filter is None or self.filter == "*" or self.filter in tensor

    def at(self, place: float) -> float:
        """Several values are a gradient from a slice's first layer (place 0) to its last (1)."""
        index, share = divmod(place * (len(self.value) - 1), 1)
        low, high = (self.value + self.value[-1:])[int(index) : int(index) + 2]
        return round(low + share * (high - low), 12) if share else low


class Parameters(BaseModel):
    """A passthrough merge reads no other parameter."""

    scale: Annotated[list[Rule], Field(max_length=MAX_FILTERS), BeforeValidator(_rules)] = []


Name = Annotated[str, BeforeValidator(_model_name)]


class _Scaled(_Closed):
    parameters: Parameters | None = None

    @property
    def rules(self) -> list[Rule]:
        return self.parameters.scale if self.parameters else []


class WholeModel(_Scaled):
    model: Name


class Source(WholeModel):
    layer_range: tuple[int, int]


class Slice(_Scaled):
    sources: list[Source] = Field(min_length=1)
    base_model: Name | None = None


class Module(_Scaled):
    slices: Annotated[list[Slice], Field(max_length=MAX_VISITS)] | None = None
    models: list[WholeModel] | None = None


class Tokenizer(_Closed):
    source: Name | None = None
    tokens: dict[Any, Any] | None = None
    pad_to_multiple_of: int | None = None


class Recipe(Module):
    model_config = ConfigDict(extra="ignore")  # `dtype`, `name`, and keys that only hold anchors

    modules: dict[str, Module] | None = None
    base_model: Name | None = None
    tokenizer_source: Name | None = None
    tokenizer: Tokenizer | None = None
