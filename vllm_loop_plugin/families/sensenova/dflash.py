"""Finds the target's hidden states that a DFlash draft reads, from the draft's `config.json`."""

from collections.abc import Collection, Sequence
from typing import Any

from vllm_loop_plugin.base.validation import invalid, is_integer, json_object

FINAL_NORM = "final_postnorm"
# Where a config may list them, as (object, key), the most complete first. vLLM knows the last.
_PLACES = (
    (None, "target_feature_sources"),
    ("dflash_config", "target_feature_sources"),
    ("loop_teacher", "feature_sources"),
    ("dflash_config", "target_layer_ids"),
)


def read_taps(
    config: dict[str, Any], visits: Sequence[int], routed_outputs: Collection[int]
) -> list[int]:
    """Returns the number of visits before each hidden state. The final norm counts as one more.

    `routed_outputs` are the stored layers whose output is still several streams.
    """
    for parent, key in _PLACES:
        owner = f"The draft's {parent or 'config'}"
        values = json_object(owner, (config.get(parent) or {}) if parent else config)
        if values.get(key) is not None:
            break
    features: Any = values.get(key)
    has_final_norm = isinstance(features, list) and features[-1:] == [FINAL_NORM]
    read = features[:-1] if has_final_norm else features
    is_valid = isinstance(read, list) and all(is_integer(v) and 0 <= v < len(visits) for v in read)
    remedy = "Use a draft that was trained for this model and plan."
    if not (is_valid and read and read == sorted(set(read))):
        rule = f"It must list visits from 0 to {len(visits) - 1} in rising order, and may end in"
        raise invalid(f"{owner}.{key}", features, f"{rule} {FINAL_NORM!r}. {remedy}")
    for visit in read:
        if visits[visit] in routed_outputs:
            cause = f"The output of visit {visit} is several streams wide, which no draft can read."
            raise invalid(f"{owner}.{key}", features, f"{cause} {remedy}")
    return [visit + 1 for visit in read] + [len(visits) + 1] * has_final_norm
