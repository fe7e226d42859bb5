"""A mergekit YAML gives the model that mergekit would write, or is refused."""

import re
from unittest import mock

import pytest
import torch
import yaml
from safetensors.torch import save_file

from tests.support import families, oracle
from tests.support.quantize import read_config
from vllm_loop_plugin.loop.export_format import export_config
from vllm_loop_plugin.tools.plans.given import read_plan
from vllm_loop_plugin.tools.plans.mergekit.tensors import LAYOUTS, layout_of, tensors_of

LLAMA = {"model_type": "llama", "num_hidden_layers": 6}
BY_HAND = """\
---
name: tiny-self-merge
const_tag: &MODEL org/tiny
const_tag: &HALF 5e-1
weaker: &weaker
  parameters:
    scale:
      - filter: o_proj
        value: *HALF
      - filter: down_proj
        value: *HALF
      - value: 1.0
slices:
  - sources:
    - model: *MODEL
      layer_range: [0, 4]
  - sources:
    - model: *MODEL
      layer_range: [2,4]
      <<: *weaker
  - sources:
    - model: *MODEL
      layer_range:
      - 4
      - 6
merge_method: passthrough
base_model: *MODEL
tokenizer_source: base
parameters: {int8_mask: true}
dtype: bfloat16
"""


def scale(value, filters="o_proj down_proj"):
    return {"parameters": {"scale": [{"filter": f, "value": value} for f in filters.split()]}}


def piece(start, end, model="org/tiny", **more):
    return {"sources": [{"model": model, "layer_range": [start, end], **more}]}


def repeat(**more):
    return {"slices": [piece(0, 4), piece(2, 4, **more), piece(4, 6)]}


@pytest.fixture
def read(tmp_path):
    def read(recipe):
        is_text = isinstance(recipe, str)
        text = recipe if is_text else yaml.safe_dump({"merge_method": "passthrough"} | recipe)
        (tmp_path / "merge.yml").write_text(text)
        return read_plan(str(tmp_path / "merge.yml"))

    return read


_SPELT_OUT = {"model": {"path": "org/tiny", "revision": "v1"}, "lora": None}
_HALF = [[0, 4], [2, 4, 0.5], [4, 6]]


@pytest.mark.parametrize(
    ("recipe", "slices"),
    [
        (BY_HAND, _HALF),
        ({"modules": {"default": repeat(**scale(0.5))}}, _HALF),
        ({"slices": [piece(0, 4), piece(2, 4) | scale(0.5), piece(4, 6)]}, _HALF),
        (repeat(**scale(0.5, "self_attn.o_proj.weight mlp.down")), _HALF),
        (repeat(**scale(1, "*")) | scale(0.5), [[0, 4, 0.5], [2, 4], [4, 6, 0.5]]),
        # A tensor that the source's filters miss falls through to the slice's.
        ({"slices": [piece(0, 6, **scale(2, "o_proj")) | scale(2, "down_proj")]}, [[0, 6, 2]]),
        ({"slices": [piece(0, 6, **scale(2)) | scale(3)]}, [[0, 6, 2]]),
        (repeat(parameters={"scale": 0}), [[0, 4], [2, 4, 0], [4, 6]]),
        (repeat(parameters={"scale": [1, 1], "weight": 0.5}), [[0, 4], [2, 4], [4, 6]]),
        (
            {"slices": [piece(0, 5, **scale([1, 1, 0.2])), piece(5, 6, **scale([0, 0.1]))]},
            [[0, 3], [3, 4, 0.6], [4, 5, 0.2], [5, 6, 0.1]],
        ),
        ({"slices": [piece(0, 0, "org/tiny@v1"), piece(1, 6, _SPELT_OUT)]}, [[1, 6]]),
    ],
)
def test_a_self_merge(recipe, slices, read):
    plan = read(recipe)
    assert plan.loop_settings(LLAMA) == {"slices": slices}
    assert plan.model.startswith("org/tiny")


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        (repeat(model="org/other"), "different models: org/tiny, org/other"),
        (repeat(model="org/tiny@v2"), "different models: org/tiny, org/tiny@v2"),
        (repeat() | {"base_model": "org/base"}, "org/base"),
        (repeat() | {"tokenizer_source": "model:org/words"}, ", org/words"),
        (repeat() | {"tokenizer": {"tokens": {"<x>": {}}}}, "tokenizer.tokens"),
        ({"slices": [piece(0, 6, "org/tiny+org/lora")]}, "LoRA adapter org/lora"),
        (repeat() | {"merge_method": "slerp"}, "merge_method is 'slerp'"),
        (repeat() | {"merge_method": None}, "merge_method is missing"),
        ({"slices": [{"sources": piece(0, 6)["sources"] * 2}]}, "has 2 sources"),
        ({"models": [{"model": "org/tiny"}]}, "no slices"),
        ({"modules": {"text_decoder": repeat(), "vision_tower": repeat()}}, "'vision_tower'"),
        (repeat(scale=0.5), "slices[1].sources[0] has the unknown key 'scale'"),
        (repeat(layer_range=[4, 2]), "layer_range is [4, 2]"),
        (repeat(layer_range="2-4"), "layer_range is '2-4'"),
        (repeat(**scale("0,5")), "is '0,5'"),
        (repeat(**scale(11)), "is 11"),
        ({"slices": [piece(0, 6)] * 200}, "at most 1024 visits"),
    ],
)
def test_what_is_no_self_merge(recipe, cause, read):
    with pytest.raises(ValueError, match=re.escape(cause)):
        read(recipe)


_GEMMA, _HYBRID = {"model_type": "gemma2"}, {"model_type": "qwen3_5_text"}
_HYBRID["layer_types"] = ["linear_attention", "full_attention"] * 3


@pytest.mark.parametrize(
    ("recipe", "changes", "cause"),
    [
        (repeat(**scale(0.5, "down_proj")), {}, "o_proj.weight by 1, but model.layers.N.mlp.down"),
        (repeat(**scale(0.5, "o_proj down_proj k_proj")), {}, "k_proj.weight by 0.5"),
        (repeat(**scale(0.5, "o_proj mlp")), {}, "gate_proj.weight by 0.5"),
        (repeat(parameters={"scale": 0.5}), {}, "q_proj.weight by 0.5"),
        (repeat(**scale(0.5, "o_proj down_proj layers.3.")), {}, "the filter 'layers.3.'"),
        (repeat(**scale(0.5)) | scale(2, "embed_tokens"), {}, "[0] scales model.embed_tokens"),
        (repeat(**scale(0.5)) | scale(2, "lm_head"), {}, "[2] scales lm_head"),
        (repeat(**scale(0.5, "o_proj.weight down_proj")), {"attention_bias": True}, "o_proj.bias"),
        (repeat(**scale(0.5)), _GEMMA, "a norm undoes that"),
        (repeat(**scale(0.5)), {"model_type": "mixtral"}, "experts.N.w2.weight by 1"),
        (repeat(**scale(0.5)), _HYBRID, "linear_attn.out_proj.weight by 1"),
        (repeat(**scale(0.5)), {"model_type": "falcon"}, "the type 'falcon'"),
    ],
)
def test_another_scale_is_refused_with_the_nearest_plan(recipe, changes, cause, read):
    with pytest.raises(ValueError, match=f"{re.escape(cause)}.*--plan 0:4,2:4@0.5,4:6$"):
        read(recipe).loop_settings(LLAMA | changes)


def test_what_depends_on_the_model(read):
    export = export_config(LLAMA, {"slices": [[0, 2]]})
    assert read(BY_HAND).loop_settings(export) == {"slices": _HALF}
    attention_only = read({"slices": [piece(0, 4), piece(3, 4, **scale(0.5))]})
    assert attention_only.loop_settings(LLAMA | _HYBRID)["slices"][1] == [3, 4, 0.5]
    assert read(repeat()).loop_settings(LLAMA | {"model_type": "falcon"})["slices"][1] == [2, 4]
    with pytest.raises(ValueError, match="the filter 'o_proj' picks no"):
        read(repeat(**scale(0.5))).loop_settings(LLAMA | {"model_type": "gpt2"})
    with pytest.raises(ValueError, match="tower"):
        read(repeat() | scale(0.5)).loop_settings({"text_config": LLAMA})
    with pytest.raises(ValueError, match="end <= 5"):
        read(repeat()).loop_settings(LLAMA | {"num_hidden_layers": 5})


_EXPERTS = {"num_experts": 4, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
_PLAIN = families.MODELS["phi3"][1]
_MORE_MODELS = {
    "gemma": ("GemmaForCausalLM", _PLAIN),
    "olmo": ("OlmoForCausalLM", _PLAIN),
    "cohere": ("CohereForCausalLM", _PLAIN),
    "ministral": ("MinistralForCausalLM", _PLAIN),
    "ministral3": ("Ministral3ForCausalLM", _PLAIN),
    "qwen2_moe": ("Qwen2MoeForCausalLM", _PLAIN | _EXPERTS),
    "llama": ("LlamaForCausalLM", _PLAIN | {"attention_bias": True, "mlp_bias": True}),
}
_FILTERS = {"mixtral": "o_proj w2", "gpt2": "c_proj", "qwen3_5_text": "o_proj out_proj down_proj"}


# These two are multimodal, and a plan reads the type of their `text_config`.
@pytest.mark.parametrize("family", sorted(LAYOUTS.keys() - {"gemma3", "qwen3_5"}))
@torch.no_grad()
def test_each_known_family_against_scaled_tensors(family, read, tmp_path):
    """The oracle multiplies the stored tensors that the filters pick, as mergekit does."""
    with mock.patch.dict(families.MODELS, _MORE_MODELS):
        model = families.write_model(family, tmp_path)
    config, stored = read_config(tmp_path), oracle.read_tensors(tmp_path)
    layout, filters = layout_of(config), _FILTERS.get(family, "o_proj down_proj")
    known = [*tensors_of(layout.before + layout.after), *layout.output_tensors()]
    known = "\n".join(known + layout.other_tensors())
    names = {re.sub(r"\.\d+\.", ".N.", name).replace(".language_", ".@") for name in stored}
    assert [name for name in names if name.replace("model.@", "") not in known] == []

    def logits(model):
        return model.eval()(torch.arange(12)[None], use_cache=False).logits

    def merged(factor):
        picked = re.compile(rf"(layers|h)\.[23]\..*({filters.replace(' ', '|')})").search
        tensors = {n: t.float() * (factor if picked(n) else 1) for n, t in stored.items()}
        save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
        return logits(type(model).from_pretrained(tmp_path, dtype=torch.float32))

    def planned(factor):
        """Shrinks each update in place, without a word of which tensors make it."""
        layers = model.transformer.h if family == "gpt2" else model.model.layers
        ends = "post_(attention|feedforward|self_attn|mlp)_layernorm"
        is_normed = any(re.match("post_(feedforward|mlp)", name) for name in layers[2]._modules)
        hooks = [
            module.register_forward_hook(
                lambda *call: (
                    (call[2][0] * factor, *call[2][1:])
                    if isinstance(call[2], tuple)
                    else call[2] * factor
                )
            )
            for layer in layers[2:4]
            for name, module in layer.named_children()
            if re.fullmatch(ends if is_normed else ".*attn|mlp", name)
        ]
        result = logits(model)
        for hook in hooks:
            hook.remove()
        return result

    for factor in (0, 0.5):
        plan = read({"slices": [piece(0, 2), piece(2, 4, **scale(factor, filters)), piece(4, 6)]})
        if torch.allclose(merged(factor), planned(factor), atol=1e-3):
            assert plan.loop_settings(config) == {"slices": [[0, 2], [2, 4, factor], [4, 6]]}
        else:
            with pytest.raises(ValueError, match="a norm undoes that"):
                plan.loop_settings(config)
