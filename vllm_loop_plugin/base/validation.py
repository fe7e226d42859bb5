"""Validates configs and flags. Each error names the field, its value and the remedy."""

import difflib
import re
import reprlib
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError


class _ShortRepr(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        # Python refuses to print an integer of thousands of digits.
        return repr(x) if abs(x) < 10**30 else "a number of over 30 digits"


short_repr = _ShortRepr().repr


def is_integer(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def one_line(error: BaseException, limit: int) -> str:
    """Shortens a library's error message, so that the plugin can quote it as a cause."""
    return " ".join(str(error).split())[:limit]


def closest(key: object, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Returns the known key that `key` is probably a misspelling of."""
    return next(iter(difflib.get_close_matches(str(key)[:100], list(known), 1, cutoff)), None)


def invalid(field: str, value: object, remedy: str) -> ValueError:
    return ValueError(f"{field} is {short_repr(value)}. {remedy}")


def json_object(field: str, value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise invalid(field, value, "Set it to a JSON object.")
    return value


def validate(model: Any, name: str, values: object, **context: object) -> Any:
    """Builds a pydantic `model` from the JSON object `name`, or raises one plain `ValueError`.

    The remedy is the text that a validator raised, or else the field's `description`.
    """
    try:
        return model.model_validate(json_object(name, values), context=context)
    except ValidationError as errors:
        # A misspelt key also leaves a field missing, and is the more useful of the two errors.
        error = min(errors.errors(), key=lambda each: each["type"] != "extra_forbidden")
    steps = [f"[{step}]" if isinstance(step, int) else f".{step}" for step in error["loc"]]
    value = "missing" if error["type"] == "missing" else short_repr(error["input"])
    if error["type"] == "extra_forbidden":
        key, known = error["loc"][-1], model.model_fields if len(steps) == 1 else ()
        remedy = f"Did you mean {meant!r}?" if (meant := closest(key, known)) else "Remove it."
        keys = f" The keys are: {', '.join(known)}." if known else ""
        owner = name + "".join(steps[:-1])
        raise ValueError(
            f"{owner} has the unknown key {short_repr(key)} (set to {value}). {remedy}{keys}"
        )
    field = model.model_fields.get(error["loc"][0]) if steps else None
    if field and field.description and error["type"] != "value_error":
        remedy = f"Set it to {field.description}"
    else:
        remedy = re.sub("^Input should be", "Set it to", error["msg"].removeprefix("Value error, "))
    raise ValueError(f"{name}{''.join(steps)} is {value}. {remedy.rstrip('.')}.")


class StrictModel(BaseModel):
    """A JSON object in which no key is unknown and no value is converted to another type."""

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, name: str, values: object, **context: object) -> Self:
        return validate(cls, name, values, **context)

    @classmethod
    def of_attributes(cls, config: object, **context: object) -> Self:
        """Takes those of a model config's keys that this class has."""
        given = {key: getattr(config, key) for key in cls.model_fields if hasattr(config, key)}
        return cls.parse("config", given, **context)


def _compile_regexes(patterns: tuple[str, ...]) -> tuple[str, ...]:
    for pattern in (each for each in patterns if each.startswith("re:")):
        try:
            re.compile(pattern[3:])
        except re.error as error:
            raise ValueError(
                f"Correct the regular expression {short_repr(pattern)}: {error}"
            ) from None
    return patterns


# Names of layers, or regular expressions after "re:". A quantizer may write null for none.
LayerPatterns = Annotated[
    tuple[str, ...],
    Field(strict=False, description="a list of layer names"),
    BeforeValidator(lambda patterns: patterns or ()),
    AfterValidator(_compile_regexes),
]


def refuse_options(model: str, config: object, only_values: Mapping[str, object]) -> None:
    """Raises for a key of a model's config that is set, but not to the one value that is built."""
    for key, only in only_values.items():
        if (value := getattr(config, key, None)) not in (None, only):
            remedy = f"The plugin runs {model} only with {only!r}. Use a published checkpoint."
            raise invalid(key, value, remedy)


def refuse_flags(model: str, flags: Iterable[tuple[object, str, str]]) -> None:
    """Raises for the first (is it set, the flag, the reason and the remedy) that is set."""
    for is_set, flag, explanation in flags:
        if is_set:
            raise ValueError(f"{flag} does not work with {model}: {explanation}")
