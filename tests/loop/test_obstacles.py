"""Models that would be wrong in a loop are refused by what they do, whatever their name."""

import functools

import pytest
import torch
import transformers as hf
from vllm.model_executor.models.qwen3 import Qwen3DecoderLayer, Qwen3Model

from tests.support import families
from tests.support.configs import load_model
from vllm_loop_plugin.loop.decoder import CannotLoopError

LOOP = {"loop_settings": {"start": 1, "end": 3, "eval_count": 2}}
build = functools.partial(load_model, load_format="dummy", skip_tokenizer_init=True)


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3")
    families.write_model("qwen3", folder, num_hidden_layers=4)
    return folder


def reads_a_table(self, input_ids, positions, intermediate_tensors, x):
    scales = [0.1, 0.2, 0.3, 0.4]
    for number, layer in enumerate(self.layers):
        x, _ = layer(positions, x, scales[number])


def passes_the_number(self, input_ids, positions, intermediate_tensors, x):
    for number, layer in enumerate(self.layers):
        x, _ = layer(positions, x, number)


def adds_features_after_the_first_layer(self, input_ids, positions, intermediate_tensors, x):
    for number, layer in enumerate(self.layers):
        x, _ = layer(positions, x, None)
        x = x + 1 if number == 0 else x


def adds_them_in_place(self, input_ids, positions, intermediate_tensors, x):
    for number, layer in enumerate(self.layers):
        x, _ = layer(positions, x, None)
        if number < 3:
            x += 1


def stops_at_the_stored_count(self, input_ids, positions, intermediate_tensors, x):
    for layer in self.layers[: self.config.num_hidden_layers]:
        x, _ = layer(positions, x, None)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (reads_a_table, "inputs that go by their number"),
        (passes_the_number, "inputs that go by their number"),
        (adds_features_after_the_first_layer, "inputs that go by their number"),
        (adds_them_in_place, "inputs that go by their number"),
        (stops_at_the_stored_count, "does not run its layers once each"),
    ],
)
def test_a_decoder_that_goes_by_position(forward, reason, qwen3, monkeypatch):
    monkeypatch.setattr(Qwen3Model, "forward", forward)
    with pytest.raises(CannotLoopError, match=reason):
        build(qwen3, hf_overrides=LOOP)


def links_to_the_next_norm(decoder):
    vars(decoder.layers[1].mlp)["next_norm"] = decoder.layers[2].input_layernorm


def reuses_an_indexer(decoder):
    decoder.layers[1].self_attn.skip_topk = True


def knows_its_number(decoder):
    for number, layer in enumerate(decoder.layers):
        layer.slot = number


def decodes_by_hand(decoder):
    decoder.specialized_decode = None


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (links_to_the_next_norm, "another layer's weights"),
        (reuses_an_indexer, "another layer's indexer"),
        (knows_its_number, "compute with their own number"),
        (decodes_by_hand, "hand-written path"),
    ],
)
def test_layers_that_depend_on_their_place(change, reason, qwen3, monkeypatch):
    def changed(self, stock=Qwen3Model.__init__, **arguments):
        stock(self, **arguments)
        change(self)

    monkeypatch.setattr(Qwen3Model, "__init__", changed)
    monkeypatch.setattr(Qwen3DecoderLayer, "forward", lambda self, *_: self.write())
    monkeypatch.setattr(Qwen3DecoderLayer, "write", lambda self: self.slot, raising=False)
    with pytest.raises(CannotLoopError, match=reason):
        build(qwen3, hf_overrides=LOOP)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"num_kv_shared_layers": 2}, "read another layer's KV cache"),
        ({"hidden_size_per_layer_input": 64}, "inputs that go by their number"),
        ({}, None),
    ],
)
def test_gemma_4_loops_only_without_shared_caches_and_per_layer_inputs(settings, reason, tmp_path):
    sizes = families.SIZES | {"layer_types": ["sliding_attention", "full_attention"] * 3}
    sizes |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 320}
    config = hf.Gemma4TextConfig(architectures=["Gemma4ForCausalLM"], **sizes | settings)
    config.save_pretrained(tmp_path)
    if reason is None:
        assert len(build(tmp_path, hf_overrides=LOOP).model.layers) == 8
    else:
        with pytest.raises(CannotLoopError, match=reason):
            build(tmp_path, hf_overrides=LOOP)


def test_deepseek_in_fp16_must_start_with_layer_0_alone(tmp_path):
    families.write_model("deepseek_v3", tmp_path)
    build(tmp_path, hf_overrides=LOOP, dtype=torch.float16)
    again = {"loop_settings": {"start": 0, "end": 2, "eval_count": 2}}
    with pytest.raises(CannotLoopError, match="layer 0 must run first and only once"):
        build(tmp_path, hf_overrides=again, dtype=torch.float16)


def test_a_projection_before_the_layers_is_no_obstacle(tmp_path):
    families.write_model("opt", tmp_path, word_embed_proj_dim=128)
    assert len(build(tmp_path, hf_overrides=LOOP).model.decoder.layers) == 8
