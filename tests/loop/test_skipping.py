"""Stored layers that a plan never visits."""

import gc

import pytest
import torch
import transformers as hf

from tests.support import families
from tests.support.configs import load_model

ENDS_ONLY = {"loop_settings": {"slices": [[0, 1], [5, 6]]}}


def live_parameters():
    gc.collect()
    return {id(p): p for p in gc.get_objects() if issubclass(type(p), torch.nn.Parameter)}


def assert_freed(load):
    before = live_parameters()
    model = load()
    known = {*before, *map(id, model.parameters())}
    assert [
        p.shape for key, p in live_parameters().items() if key not in known and not p.is_meta
    ] == []
    return model


@pytest.mark.parametrize("impl", ["vllm", "transformers"])
@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_their_memory_is_freed(family, impl, tmp_path):
    families.write_model(family, tmp_path)
    model = assert_freed(lambda: load_model(tmp_path, hf_overrides=ENDS_ONLY, model_impl=impl))
    if family == "qwen3_moe":
        assert model.num_moe_layers == len(model.moe_layers) == 2


def test_they_leave_a_second_list_of_the_layers_too(tmp_path):
    """Gemma 4 keeps one for its fast prefill."""
    sizes = families.SIZES | {"layer_types": ["sliding_attention", "full_attention"] * 3}
    config = hf.Gemma4TextConfig(hidden_size_per_layer_input=0, **sizes)
    hf.Gemma4ForCausalLM(config).save_pretrained(tmp_path)
    model = load_model(tmp_path, hf_overrides=ENDS_ONLY, skip_tokenizer_init=True)
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    assert {name.split("layers.")[1][0] for name in names if "layers." in name} == {"0", "5"}


@pytest.mark.parametrize(("layers", "kind"), [([3, 4], "recurrent"), ([0, 3], "attention")])
def test_a_hybrid_must_visit_both_kinds_of_layer(layers, kind, tmp_path):
    families.write_model("qwen3_5_text", tmp_path)
    with pytest.raises(ValueError, match=f"skips all {kind} layers"):
        load_model(tmp_path, hf_overrides={"loop_settings": {"slices": [layers, layers]}})
