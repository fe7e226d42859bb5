"""The names that mergekit's filters are matched against, for each `model_type` that is known.

`N` stands for the number of a layer or of an expert, so a filter with such a number matches none.
"""

from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Layout:
    """A model's modules. Those of a layer are relative to `prefix`."""

    outputs: tuple[str, ...]  # the last projection of each sublayer
    others: tuple[str, ...]  # it may list more than a model has
    has_norms_after: bool = False  # whether a norm follows each of the `outputs`
    has_biases: bool = False  # on the `outputs`
    prefix: str = "model.layers.N."
    before: tuple[str, ...] = ("model.embed_tokens",)
    after: tuple[str, ...] = ("model.norm", "lm_head")

    def output_tensors(self, kind: str | None = None) -> list[str]:
        return tensors_of(self._in_layer(self.outputs, kind), self.has_biases)

    def other_tensors(self, kind: str | None = None) -> list[str]:
        return tensors_of(self._in_layer(self.others, kind))

    def _in_layer(self, modules: tuple[str, ...], kind: str | None) -> tuple[str, ...]:
        """`kind` is the layer's entry in `layer_types`. Without it, every kind counts."""
        absent = "self_attn." if kind == "linear_attention" else "linear_attn."
        return tuple(self.prefix + n for n in modules if not (kind and n.startswith(absent)))


def tensors_of(modules: tuple[str, ...], has_biases: bool = True) -> list[str]:
    kinds = ("weight", "bias") if has_biases else ("weight",)
    return [f"{module}.{kind}" for kind in kinds for module in modules]


def _under(parent: str, names: str) -> tuple[str, ...]:
    return tuple(f"{parent}.{name}" for name in names.split())


_O_PROJ = "self_attn.o_proj"
_NORMS = ("input_layernorm", "post_attention_layernorm")
_ATTENTION = (*_under("self_attn", "q_proj k_proj v_proj q_norm k_norm"), *_NORMS)
LLAMA = Layout((_O_PROJ, "mlp.down_proj"), (*_ATTENTION, *_under("mlp", "gate_proj up_proj")))


def _llama_with(*others: str, outputs: tuple[str, ...] = (), **changes: Any) -> Layout:
    return Layout((*LLAMA.outputs, *outputs), (*LLAMA.others, *others), **changes)


_EXPERTS = ("mlp.gate", *_under("mlp.experts.N", "gate_proj up_proj"))
_LATENT = "q_a_proj q_a_layernorm q_b_proj kv_a_proj_with_mqa kv_a_layernorm kv_b_proj"
_DELTA_NET = "in_proj_qkv in_proj_z in_proj_a in_proj_b conv1d norm A_log dt_bias"
_LAYOUTS = {
    "llama mistral ministral ministral3 qwen2 qwen3 gemma granite smollm3 olmo cohere": LLAMA,
    "phi3": Layout(LLAMA.outputs, ("self_attn.qkv_proj", "mlp.gate_up_proj", *_NORMS)),
    "minicpm3": _llama_with(*_under("self_attn", _LATENT)),
    "qwen3_5 qwen3_5_text": _llama_with(
        *_under("linear_attn", _DELTA_NET), outputs=("linear_attn.out_proj",)
    ),
    "qwen3_moe olmoe": _llama_with(*_EXPERTS, outputs=("mlp.experts.N.down_proj",)),
    "qwen2_moe": _llama_with(
        *(*_EXPERTS, "mlp.shared_expert_gate", *_under("mlp.shared_expert", "gate_proj up_proj")),
        outputs=("mlp.experts.N.down_proj", "mlp.shared_expert.down_proj"),
    ),
    "mixtral": Layout(
        (_O_PROJ, "block_sparse_moe.experts.N.w2"),
        (*_ATTENTION, *_under("block_sparse_moe", "gate experts.N.w1 experts.N.w3")),
    ),
    "gemma2 gemma3 gemma3_text olmo2 olmo3": _llama_with(
        "pre_feedforward_layernorm", "post_feedforward_layernorm", has_norms_after=True
    ),
    "glm4": _llama_with(
        "mlp.gate_up_proj", "post_self_attn_layernorm", "post_mlp_layernorm", has_norms_after=True
    ),
    "gpt2": Layout(
        ("attn.c_proj", "mlp.c_proj"),
        ("attn.c_attn", "mlp.c_fc", "ln_1", "ln_2"),
        has_biases=True,
        prefix="transformer.h.N.",
        before=_under("transformer", "wte wpe"),
        after=("transformer.ln_f", "lm_head"),
    ),
}
LAYOUTS = {name: layout for names, layout in _LAYOUTS.items() for name in names.split()}


def layout_of(decoder: dict[str, Any]) -> Layout | None:
    """`decoder` is config.json, or the language model's part of it."""
    layout = LAYOUTS.get(str(decoder.get("model_type")))
    if layout and (decoder.get("attention_bias") or decoder.get("mlp_bias")):
        return replace(layout, has_biases=True)
    return layout
