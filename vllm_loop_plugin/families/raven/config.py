"""The publisher's config keys, and the three kinds of layer that share them."""

import math
from collections.abc import Collection
from enum import StrEnum
from typing import Any

from pydantic import Field, PositiveFloat, PositiveInt, field_validator
from transformers import PreTrainedConfig

from vllm_loop_plugin.base.validation import StrictModel, invalid
from vllm_loop_plugin.loop.plan import MAX_VISITS, Plan, check_passes

_COUNT = "a number of layers"


class RavenConfig(PreTrainedConfig):
    model_type = "huginn_raven"
    # Only a retrofit has these. transformers reads RoPE's keys for a class that declares them.
    max_position_embeddings: int = 0  # then `block_size` counts
    rope_parameters: dict[str, Any] | None = None
    default_theta = None

    def __post_init__(self, **kwargs: Any) -> None:
        for rope in (self.rope_parameters or {}, kwargs.get("rope_scaling") or {}):
            if "longrope" in (rope.get("rope_type"), rope.get("type")):
                raise invalid("rope_scaling", rope, "LongRoPE is not built here. Remove it.")
        super().__post_init__(**kwargs)


class Kind(StrEnum):
    """No key of a published config names it."""

    HUGINN = "huginn"  # norms before each sublayer, and after each residual sum
    LLAMA = "llama"  # norms before each sublayer
    OLMO = "olmo"  # norms after each sublayer, and on q and k

    @classmethod
    def of_tensors(cls, names: Collection[str]) -> "Kind":
        if any(".norm_3." in name for name in names):
            return cls.HUGINN
        return cls.OLMO if any(".attn.q_norm." in name for name in names) else cls.LLAMA


class InitValues(StrictModel):
    std: float = Field(ge=0, description="the initial state's deviation, a number from 0 on")
    embed_scale: PositiveFloat
    embedding: float | None = None  # these two served training
    out_proj: float | None = None


class Sizes(StrictModel):
    """The defaults are those of the publisher's config class, which are Huginn's."""

    n_embd: PositiveInt = 5280
    n_heads: PositiveInt = 55
    intermediate_size: PositiveInt = 17920
    vocab_size: PositiveInt = 65536
    block_size: PositiveInt = 4096
    norm_eps: PositiveFloat = 1e-6
    rope_base: PositiveFloat = 50000
    qk_bias: bool = True
    tie_embeddings: bool = True
    n_layers_in_prelude: int = Field(2, ge=0, le=MAX_VISITS // 4, description=_COUNT)
    n_layers_in_recurrent_block: int = Field(4, ge=1, le=MAX_VISITS // 4, description=_COUNT)
    n_layers_in_coda: int = Field(2, ge=0, le=MAX_VISITS // 4, description=_COUNT)
    mean_recurrence: int = Field(32, description="the number of passes, an integer")

    @field_validator("mean_recurrence")
    @classmethod
    def _fits_a_plan(cls, passes: int, info: Any) -> int:
        layers = {key: n for key, n in info.data.items() if key.startswith("n_layers_in_")}
        core = layers.get("n_layers_in_recurrent_block", 1)
        return check_passes(passes, core, sum(layers.values()))

    @property
    def parts(self) -> dict[str, range]:
        """The stored layers of each part, by its name in a checkpoint."""
        start = self.n_layers_in_prelude
        end = start + self.n_layers_in_recurrent_block
        coda = range(end, end + self.n_layers_in_coda)
        return {"prelude": range(start), "core_block": range(start, end), "coda": coda}

    def plan(self) -> Plan:
        prelude, core, coda = self.parts.values()
        return Plan(coda.stop, tuple(filter(None, (prelude, *[core] * self.mean_recurrence, coda))))


def add_vllms_keys(config: PreTrainedConfig, kind: Kind, stored: dict[str, Any]) -> None:
    """Gives the config the names by which vLLM sizes caches and contexts."""
    sizes = Sizes.of_attributes(config)
    kv_heads = getattr(config, "num_key_value_heads", None) or sizes.n_heads
    if sizes.qk_bias and kv_heads != sizes.n_heads:
        remedy = f"It has no form for {kv_heads} KV heads of {sizes.n_heads}. Set it to false."
        raise invalid("qk_bias", True, remedy)
    if sizes.qk_bias and kind is Kind.OLMO:
        raise invalid("qk_bias", True, "No layer of OLMo's kind has it. Set it to false.")
    config.update(
        {
            **sizes.model_dump(),
            "hidden_size": sizes.n_embd,
            "num_attention_heads": sizes.n_heads,
            "num_key_value_heads": kv_heads,
            "head_dim": getattr(config, "head_dim", None) or sizes.n_embd // sizes.n_heads,
            "num_hidden_layers": sizes.plan().num_stored,
            "max_position_embeddings": config.max_position_embeddings or sizes.block_size,
            "rope_parameters": _rope_parameters(config, kind, stored, sizes.rope_base),
            "tie_word_embeddings": sizes.tie_embeddings
            and getattr(config, "tie_word_embeddings", True),
        }
    )


def _rope_parameters(
    config: PreTrainedConfig, kind: Kind, stored: dict[str, Any], rope_base: float
) -> dict[str, Any]:
    """Huginn reads `rope_base`. A retrofit has that key too, but reads its base model's."""
    given = {"rope_type": "default"} | (config.rope_parameters or {})
    # An override replaces `rope_parameters` whole, and transformers has moved the theta there.
    places = (vars(config), given, stored, stored.get("rope_parameters") or {})
    theta = next(filter(None, (place.get("rope_theta") for place in places)), None)
    if kind is Kind.HUGINN:
        if given["rope_type"] != "default":
            raise invalid("rope_scaling", given, "Huginn has no scaling of RoPE. Remove it.")
        if theta not in (None, rope_base):
            raise invalid("rope_theta", theta, "Huginn reads rope_base. Set that instead.")
        theta = rope_base
    elif theta is None:
        raise invalid("rope_theta", theta, "Set it to that of the model that was retrofitted.")
    return given | {"rope_theta": theta}


def default_init_values(hidden_size: int) -> dict[str, float]:
    return {"std": math.sqrt(2 / (5 * hidden_size)), "embed_scale": math.sqrt(hidden_size)}
