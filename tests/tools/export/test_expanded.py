"""`export --expand`, in plain transformers, against the oracle that served plans are held to."""

import json
import re

import pytest
import torch
import transformers as hf

from tests.support import families, oracle
from tests.support import quantize as q
from tests.support.engine import CHUNKS_OF_64, run_engine
from tests.support.requests import BF16_LIMIT, FP32_LIMIT, assert_match, distances
from tests.tools.export.support import (
    PLAN,
    REQUESTS,
    UNSCALED,
    assert_exact,
    export,
    in_transformers,
)
from vllm_loop_plugin.tools.export import expansion
from vllm_loop_plugin.tools.export.exclusions import Renumbering
from vllm_loop_plugin.tools.export.skeleton import CannotExpandError

QUICK = (*families.COMMON, "gpt2", "gpt_oss", "mixtral", "olmo2", "nemotron_h")


@pytest.fixture
def source(tmp_path):
    return tmp_path / "model"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def drop_from_config(folder, *keys, **changes):
    kept = {key: value for key, value in q.read_config(folder).items() if key not in keys}
    (folder / "config.json").write_text(json.dumps(kept | changes))


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(each, marks=[pytest.mark.full] * (each not in QUICK))
        for each in families.MODELS
    ],
)
def test_it_matches_the_plan(family, source, out):
    model = families.write_model(family, source)
    got = assert_exact(model, source, out)
    unscaled = oracle.answer(oracle.copy_out(model, UNSCALED), REQUESTS)
    assert min(distances(got, unscaled).values()) > 3 * BF16_LIMIT


@pytest.mark.parametrize(("family", "limit"), [("llama", 0.003), ("gemma3_text", FP32_LIMIT)])
def test_a_small_scale_survives_rounding(family, limit, source, out):
    model, plan = families.write_model(family, source), {"slices": [[0, 6], [1, 5, 0.03]]}
    export(source, out, plan, expand=True)
    expected = oracle.answer(oracle.copy_out(model, plan), REQUESTS)
    assert_match(in_transformers(type(model), out, REQUESTS), expected, limit)


def test_an_export_expands_to_its_own_plan(source, out, tmp_path):
    model = families.write_model("gemma3", source)
    export(source, looped := tmp_path / "looped")
    export(looped, out, plan=None, expand=True)
    got = in_transformers(hf.AutoModelForImageTextToText, out, REQUESTS)
    assert_match(got, oracle.answer(oracle.copy_out(model, PLAN), REQUESTS), FP32_LIMIT)
    assert "loop" not in (out / "config.json").read_text().lower()


@pytest.mark.parametrize(("period", "after"), [(2, 2), (3, None)])
def test_a_period_becomes_a_list_and_stays_only_if_true(period, after, source, out):
    families.write_model("gemma3_text", source)
    rule = {"sliding_window_pattern": period}
    drop_from_config(source, "layer_types", "_sliding_window_pattern", **rule)
    model = hf.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    assert_exact(model, source, out, {"slices": [[0, 4], [2, 6]]})
    assert q.read_config(out).get("sliding_window_pattern") == after
    assert ("ignores `layer_types`" in (out / "README.md").read_text()) == (after is None)


def test_a_threshold_moves(source):
    families.write_model("qwen2", source)
    drop_from_config(source, "layer_types", max_window_layers=5)
    config = expansion.Expansion(*source_and_plan(source)).config
    assert config["max_window_layers"] == 7
    assert config["layer_types"] == ["full_attention"] * 7 + ["sliding_attention"]


@pytest.mark.parametrize(
    ("family", "rule", "after"),
    [
        ("qwen3_moe", {"mlp_only_layers": [1]}, {"mlp_only_layers": [1, 4]}),
        ("qwen3_moe", {"decoder_sparse_step": 2}, {"mlp_only_layers": [0, 2, 5]}),
        ("deepseek_v3", {"first_k_dense_replace": 5}, {"first_k_dense_replace": 7}),
    ],
)
def test_dense_layers_stay_dense(family, rule, after, source, out):
    model = families.write_model(family, source, **rule)
    export(source, out, UNSCALED, expand=True)
    assert {key: q.read_config(out)[key] for key in after} == after
    layers = model.model.layers
    model.model.layers = torch.nn.ModuleList(layers[i] for i in oracle.visits_of(UNSCALED, 6))
    model.config.num_hidden_layers = len(model.model.layers)
    got = in_transformers(type(model), out, REQUESTS)
    assert_match(got, oracle.answer(model, REQUESTS), FP32_LIMIT)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("deepseek_v3", {"first_k_dense_replace": 2}, "cannot put layer 1 at 4: mlp.class"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, r"layer \d"),
    ],
)
def test_what_no_config_can_say_is_refused(family, changes, message, source):
    families.write_model(family, source, **changes)
    with pytest.raises(CannotExpandError, match=message):
        expansion.Expansion(*source_and_plan(source))


def source_and_plan(folder):
    return expansion.Source(str(folder)), expansion.Plan.parse(UNSCALED, 6)


def test_a_layer_that_reads_its_number_as_it_runs_is_refused(source, monkeypatch):
    families.write_model("llama", source)
    layer_class = hf.models.llama.modeling_llama.LlamaDecoderLayer
    forward = layer_class.forward

    def numbered(self, *args, **kwargs):
        return forward(self, *args, **kwargs) * (1 + self.self_attn.layer_idx)

    monkeypatch.setattr(layer_class, "forward", numbered)
    with pytest.raises(CannotExpandError, match="computes something else"):
        expansion.Expansion(*source_and_plan(source))


def test_an_mtp_layer_follows_the_last(source, out):
    families.write_model("deepseek_v3", source, num_nextn_predict_layers=1)
    mtp = {"model.layers.6.enorm.weight": torch.ones(256)}
    q.replace_tensors(source, oracle.read_tensors(source) | mtp)
    export(source, out, expand=True)
    assert [n for n in oracle.read_tensors(out) if "enorm" in n] == ["model.layers.8.enorm.weight"]


def test_shards_of_pickles_without_the_models_prefix(source, out, monkeypatch):
    monkeypatch.setattr(expansion, "_SMALLEST_SHARD", 0)
    model = families.write_model("gpt2", source)
    tensors = {n.removeprefix("transformer."): t for n, t in oracle.read_tensors(source).items()}
    (source / "model.safetensors").unlink()
    files = {name: f"pytorch_model-{i % 2}.bin" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        torch.save({name: t for name, t in tensors.items() if files[name] == file}, source / file)
    (source / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    assert_exact(model, source, out)
    assert len(list(out.glob("*.safetensors"))) > 2


def write_nvfp4(family, folder):
    families.write_model(family, folder)
    ignore = ["lm_head", "model.layers.1.mlp.down_proj"]
    config = q.compressed_config(q.compressed_group("nvfp4", inputs=False), ignore=ignore)
    rules = {
        r"layers\.1\.mlp\.down": None,
        "_proj": q.nvfp4("compressed-tensors", input_scale=False),
    }
    q.quantize_folder(folder, rules, config)


def test_packed_weights_are_copied_out_but_take_no_scale(source, out):
    write_nvfp4("llama", source)
    with pytest.raises(CannotExpandError, match=r"o_proj\.weight is quantized"):
        export(source, out, expand=True)
    export(source, out, UNSCALED, expand=True)
    expected = oracle.copy_out_tensors(oracle.read_tensors(source), oracle.visits_of(UNSCALED, 6))
    torch.testing.assert_close(oracle.read_tensors(out), expected, rtol=0, atol=0)
    ignored = [f"model.layers.{layer}.mlp.down_proj" for layer in (1, 4)]
    assert q.read_config(out)["quantization_config"]["ignore"] == ["lm_head", *ignored]


def test_a_quantized_gemma_takes_a_scale_in_its_norms(source, out):
    write_nvfp4("gemma3_text", source)
    export(source, out, expand=True)
    name = "model.layers.{}.post_attention_layernorm.weight"
    old, new = oracle.read_tensors(source)[name.format(1)], oracle.read_tensors(out)[name.format(4)]
    torch.testing.assert_close(1 + new, 0.25 * (1 + old.float()))


# Of twelve layers, layer 1 runs twice.
_COPIES = {0: [0], 1: [1, 2]} | {layer: [layer + 1] for layer in range(2, 12)}
_RENUMBER = Renumbering({"model.layers."}, _COPIES, ["tower.encoder.layers.3.weight"])


@pytest.mark.parametrize(
    ("entry", "numbers"),
    [
        ("model.layers.1.mlp", (1, 2)),
        ("model.layers.3*", (4,)),
        ("*model.layers.1.*", (1, 2)),
        ("language_model.model.layers.11.mlp", (12,)),
        (r"re:.*model\.layers\.(0|1)\..*", (0, 1, 2)),
        (r"-:model\.layers\.[2-3]\.mlp", (3, 4)),
    ],
)
def test_exclusions_are_renumbered(entry, numbers):
    expected = [re.sub(r"\(.*\)|\[.*\]|\d+", str(number), entry) for number in numbers]
    assert _RENUMBER({"ignore": [entry]}) == {"ignore": expected}
    assert _RENUMBER({entry: 4}) == dict.fromkeys(expected, 4)


@pytest.mark.parametrize(
    "entry", ["lm_head", r"re:.*layers\.\d+\.mlp", "model.layers.*.mlp", "tower.encoder.layers.3"]
)
def test_other_exclusions_stay(entry):
    assert _RENUMBER([entry]) == [entry]


@pytest.mark.parametrize(
    "entry",
    ["model.layers.1*", "re:model.layers.1.*", "layers.3.mlp", r"re:model\.layers\.(?!3)\d+\.mlp"],
)
def test_an_unclear_exclusion_is_refused(entry):
    with pytest.raises(CannotExpandError, match="cannot tell which layers"):
        _RENUMBER([entry])


@pytest.mark.engine
@pytest.mark.full
def test_it_matches_the_served_plan(source, out):
    model, plan = families.write_model("gemma3_text", source), {"slices": [[0, 4], [1, 6, 0.3]]}
    export(source, out, plan, expand=True)
    run = run_engine(source, REQUESTS, hf_overrides={"loop_settings": plan}, **CHUNKS_OF_64)
    assert_match(run.answers, in_transformers(type(model), out, REQUESTS))


def test_a_source_that_names_only_the_looped_class_gets_its_own(source, out):
    families.write_model("llama", source)
    q.update_config(source, architectures=["LoopedForCausalLM"])
    export(source, out, expand=True)
    assert q.read_config(out)["architectures"] == ["LlamaForCausalLM"]
