"""Which class a config selects, and the configs and flags that stop a start."""

import json
import shutil
import sys

import pytest
import transformers
import vllm
from vllm.config import ModelConfig
from vllm.model_executor.model_loader import get_model_cls

import vllm_loop_plugin
from tests.support import damage, families, goldens
from tests.support.configs import engine_config
from vllm_loop_plugin import features
from vllm_loop_plugin.loop.model import LoopedOrdinaryModel

LOOP = {"start": 2, "end": 6, "eval_count": 2}
MHC = {"start": 2, "end": 6, "streams": 2, "iterations": 20, "fixed_identity": False}
LOOPED = {"architectures": ["LoopedForCausalLM"], "loop_settings": LOOP}
LOOPED_LLAMA = ["LlamaForCausalLM", "LoopedForCausalLM"]


@pytest.fixture(scope="module")
def sensenova(tmp_path_factory):
    return goldens.write_case("release", tmp_path_factory.mktemp("sensenova"))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    families.write_model("llama", folder)
    return folder


def edited(folder, target, changes):
    shutil.copytree(folder, target, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    if "text_config" in changes:
        changes = changes | {"text_config": config["text_config"] | changes["text_config"]}
    (target / "config.json").write_text(json.dumps(config | changes))
    return target


def hf_config(folder, **overrides):
    return engine_config(folder, hf_overrides=overrides).model_config.hf_config


@pytest.mark.parametrize("source", ["file", "override"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loop_settings": None}, "loop_settings is None"),
        ({"loop_settings": "2-6"}, "loop_settings is '2-6'"),
        ({"loop_settings": LOOP | {"end": 9}}, "loop_settings.end is 9"),
        ({"loop_settings": LOOP | {"eval_count": 2.0}}, "eval_count is 2.0"),
        ({"loop_settings": LOOP | {"eval_count": 10**12}}, "at most 1024 visits"),
        ({"loop_settings": LOOP | {"counts": [3]}}, r"counts is \[3\]. Set it to \[2\]"),
        ({"loop_settings": LOOP | {"counts": [2.0]}}, r"counts is \[2.0\]"),
        ({"loop_settings": LOOP | {"use_gate": True}}, "use_gate is True"),
        ({"loop_settings": LOOP | {"start": 3}}, "cross a border of the loop"),
        ({"mhc": [2, 6]}, r"mhc is \[2, 6\]"),
        ({"mhc": MHC | {"end": 7}}, "mhc.start and mhc.end are 2 and 7"),
        ({"mhc": MHC | {"start": 0, "end": 8}}, "cross a border of the loop"),
        ({"mhc": MHC | {"end": 2}}, "mhc.end is 2"),
        ({"mhc": MHC | {"streams": 3}}, "mhc.streams is 3. Set it to 2 or 4"),
        ({"mhc": MHC | {"streams": 2.0}}, "mhc.streams is 2.0"),
        ({"mhc": MHC | {"iterations": 0}}, "mhc.iterations is 0"),
        ({"mhc": MHC | {"iterations": 1001}}, "mhc.iterations is 1001. .* to 1000"),
        ({"mhc": MHC | {"fixed_identity": 0}}, "fixed_identity is 0. Set it to true or false"),
        ({"mhc": MHC | {"pre_scale": 0}}, "mhc.pre_scale is 0"),
        ({"mhc": MHC | {"pre_scale": float("inf")}}, "mhc.pre_scale is inf"),
        ({"mhc": MHC | {"pre_scale": float("nan")}}, "mhc.pre_scale is nan"),
        ({"mhc": MHC | {"stream": 2}}, "'stream' .* Did you mean 'streams'"),
        ({"text_config": {"layer_types": ["linear_attention"] * 8}}, "At least one layer"),
        ({"text_config": {"layer_types": ["sliding_attention"] * 8}}, r"layer_types\[0\] is 'sl"),
        ({"text_config": {"layer_types": ["full_attention"] * 7}}, "layer_types"),
        ({"text_config": {"loop_settings": LOOP}}, "Move it to the top level"),
        ({"architectures": ["Qwen3_5ForConditionalGeneration"]}, "would not run .* its loop"),
        ({"architectures": ["LoopedForCausalLM"]}, "Set it to .'SenseNovaLoop"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_sensenova_config(changes, message, source, sensenova, tmp_path):
    folder = edited(sensenova, tmp_path, changes) if source == "file" else sensenova
    # transformers finds one of these first, and raises an error of its own.
    with pytest.raises(Exception, match=message):
        hf_config(folder, **(changes if source == "override" else {}))


def test_fixed_identity_is_required_in_the_file(sensenova, tmp_path):
    mhc = {key: value for key, value in MHC.items() if key != "fixed_identity"}
    with pytest.raises(ValueError, match=r"mhc\.fixed_identity is missing"):
        hf_config(edited(sensenova, tmp_path, {"mhc": mhc}))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"loop_settings": {"eval_cout": 3}}, "'eval_cout' .* Did you mean 'eval_count'"),
        ({"loop_settings": {"slices": [[0, 8]]}}, "unknown key 'slices'"),
        ({"loop_setings": {"eval_count": 3}}, "Did you mean 'loop_settings'"),
        ({"mch": {"iterations": 3}}, "Did you mean 'mhc'"),
        ({"eval_count": 3}, "Put it inside 'loop_settings'"),
        ({"eval_cout": 3}, "as 'eval_count'"),
        ({"use_gate": True}, "Put it inside 'loop_settings'"),
        ({"MHC": {"iterations": 3}}, "Did you mean 'mhc'"),
        ({"mhc.iterations": 3}, "Put it inside 'mhc'"),
        ({"text_config": {"eval_count": 3}}, "Put it inside 'loop_settings'"),
    ],
)
def test_misspelt_override(overrides, message, sensenova):
    with pytest.raises(ValueError, match=message):
        hf_config(sensenova, **overrides)


def test_a_training_export_needs_no_counts_and_may_have_other_keys(sensenova, tmp_path, warnings):
    exported = LOOP | {"probabilities": [1.0], "use_gate": False, "schedule": "fixed"}
    assert hf_config(edited(sensenova, tmp_path, {"loop_settings": exported})).loop_settings == LOOP
    assert "trained for" not in warnings.text


def test_eval_count_alone_keeps_the_range_and_warns(sensenova, warnings):
    config = hf_config(sensenova, loop_settings={"eval_count": 3})
    assert config.loop_settings == LOOP | {"eval_count": 3}
    assert "eval_count is 3, but the model was trained for 2." in warnings.text


def test_a_function_as_override_need_not_update_counts(sensenova):
    def three_passes(config):
        if hasattr(config, "loop_settings"):  # vLLM first calls it with an empty config
            config.loop_settings["eval_count"] = 3
        return config

    config = engine_config(sensenova, hf_overrides=three_passes).model_config.hf_config
    assert config.loop_settings == LOOP | {"eval_count": 3}


def test_sensenova_keeps_qwens_fp32_state_and_needs_no_remote_code(sensenova):
    config = engine_config(sensenova, trust_remote_code=True)
    assert config.cache_config.mamba_ssm_cache_dtype == "float32"
    assert config.model_config.architecture == "SenseNovaLoopForConditionalGeneration"


@pytest.mark.parametrize(
    ("in_file", "overrides", "expected"),
    [
        ({}, LOOPED, LOOP),
        (LOOPED, {}, LOOP),
        ({}, {"loop_settings": LOOP}, LOOP),
        (LOOPED, {"loop_settings": {"eval_count": 5}}, LOOP | {"eval_count": 5}),
        (LOOPED, {"loop_settings": {"slices": [[0, 2]]}}, {"slices": [[0, 2]]}),
    ],
)
def test_ways_to_ask_for_a_loop(in_file, overrides, expected, llama, tmp_path):
    config = hf_config(edited(llama, tmp_path, in_file), **overrides)
    assert (config.architectures, config.loop_settings) == (LOOPED_LLAMA, expected)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"architectures": ["LoopedForCausalLM"]}, "needs loop_settings"),
        ({"loop_settings": LOOP | {"counts": [2]}}, "unknown key 'counts'"),
        ({"loop_setting": LOOP}, "Did you mean 'loop_settings'"),
        ({"loop": LOOP}, "Did you mean 'loop_settings'"),
        (LOOP, "Put it inside 'loop_settings'"),
        ({"slices": [[0, 2]]}, "Put it inside 'loop_settings'"),
        ({"architecture": ["LoopedForCausalLM"]}, "Did you mean 'architectures'"),
        (LOOPED | {"mhc": MHC}, "only SenseNovaLoop.* has routers"),
        (LOOPED | {"architectures": ["LlamaForSequenceClassification"]}, "no language model"),
        ({"architectures": ["SenseNovaLoopForConditionalGeneration"]}, "model_type is 'llama'"),
    ],
)
def test_invalid_looped_config(overrides, message, llama):
    with pytest.raises(ValueError, match=message):
        hf_config(llama, **overrides)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (transformers.Phi3Config(architectures=["Phi3ForCausalLM"]), "Phi3ForCausalLM"),
        (transformers.LlamaConfig(architectures=["MistralForCausalLM"]), "MistralForCausalLM"),
        (transformers.GPT2Config(architectures=["LoopedForCausalLM"]), "GPT2LMHeadModel"),
        (transformers.HeliumConfig(architectures=["HeliumForCausalLM"]), "HeliumForCausalLM"),
    ],
    ids=["named", "named otherwise", "by its type", "not in vLLM's list"],
)
def test_the_loop_is_added_to_the_class_that_vllm_would_choose(config, expected, tmp_path):
    config.save_pretrained(tmp_path)
    plain, looped = (
        get_model_cls(ModelConfig(str(tmp_path), skip_tokenizer_init=True, hf_overrides=overrides))
        for overrides in ({"architectures": [expected]}, LOOPED)
    )
    assert looped.__bases__ == (LoopedOrdinaryModel, plain)


def test_a_published_loop_cannot_run_on_the_transformers_backend(sensenova):
    with pytest.raises(ValueError, match="--model-impl is 'transformers'"):
        engine_config(sensenova, model_impl="transformers")


@pytest.mark.parametrize("model", ["sensenova", "llama"])
@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"offload_group_size": 2}, "--offload-group-size"),
        ({"load_format": "sharded_state"}, "--load-format sharded_state"),
        ({"enable_return_routed_experts": True}, "--enable-return-routed-experts"),
        ({"additional_config": {"vllm_loop_plugin": {"kernels": "fast"}}}, "kernels is 'fast'"),
        ({"additional_config": {"vllm_loop_plugin": {"kernel": "auto"}}}, "mean 'kernels'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_flags_that_are_refused(model, args, message, request):
    overrides = LOOPED if model == "llama" else {}
    with pytest.raises(ValueError, match=message):
        engine_config(request.getfixturevalue(model), hf_overrides=overrides, **args)


@pytest.mark.parametrize("how", ["folder", "flag"])
def test_gguf_is_refused(how, tmp_path):
    goldens.write_case("release", tmp_path)
    (tmp_path / "loop-Q4_K_M.gguf").write_bytes(b"GGUF")
    if how == "folder":
        for path in tmp_path.glob("*.safetensors*"):
            path.unlink()
    with pytest.raises(ValueError, match=r"GGUF.*Use the AWQ"):
        engine_config(tmp_path, quantization="gguf" if how == "flag" else None)


def test_the_compile_key_covers_the_plan_and_the_plugin(llama, monkeypatch):
    from vllm.compilation.caching import aot_compile_hash_factors

    from vllm_loop_plugin.base import compile_key

    def key(plan):
        return aot_compile_hash_factors(engine_config(llama, hf_overrides={"loop_settings": plan}))

    first = key(LOOP)
    assert key(LOOP) == first
    assert key(LOOP | {"start": 1, "end": 5}) != first
    monkeypatch.setattr(compile_key, "plugin_build", lambda: "another")
    assert key(LOOP) != first


@pytest.fixture
def break_import(llama, monkeypatch):
    """Registers the plugin again, on a vLLM where importing a module fails."""
    hf_config(llama)  # vLLM loads its plugins once

    def register_without(module):
        with monkeypatch.context() as broken:
            broken.setitem(sys.modules, module, None)
            vllm_loop_plugin.register()

    yield register_without
    vllm_loop_plugin.register()


@pytest.mark.parametrize(
    "module",
    [
        "vllm_loop_plugin.speech.engine.engine_config",
        "vllm_loop_plugin.quantization.fp4.config",
        "vllm_loop_plugin.quantization.svdquant.config",
        "vllm.reasoning",
    ],
)
def test_a_broken_feature_leaves_looped_models_alone(module, break_import, llama, sensenova):
    break_import(module)
    assert sum(bool(feature.fault) for feature in features._load(features.FEATURES)) == 1
    assert hf_config(llama, **LOOPED).architectures == LOOPED_LLAMA
    assert hf_config(sensenova).architectures[0] == "SenseNovaLoopForConditionalGeneration"


def test_a_broken_loop_refuses_only_looped_models(break_import, llama, sensenova):
    break_import("vllm_loop_plugin.loop.engine_config")
    for folder, overrides in [(sensenova, {}), (llama, LOOPED), (llama, {"loop_settings": LOOP})]:
        with pytest.raises(ValueError, match=r"cannot run this model on vLLM .*ModuleNotFound"):
            hf_config(folder, **overrides)
    assert hf_config(llama).architectures == ["LlamaForCausalLM"]


@pytest.mark.parametrize(("method", "package"), [("loop_fp4", "fp4"), ("nunchaku", "svdquant")])
def test_a_broken_method_refuses_its_checkpoints(method, package, break_import, tmp_path):
    damage.write(method, tmp_path)
    break_import(f"vllm_loop_plugin.quantization.{package}.config")
    loop = {"hf_overrides": {"loop_settings": {"slices": [[0, 1], [0, 1]]}}}
    for flags in (damage.FLAGS[method], loop):
        with pytest.raises(ValueError, match=r"cannot run this model on vLLM .*ModuleNotFound"):
            engine_config(tmp_path, **flags)


@pytest.mark.parametrize(
    ("table", "entry"), [("FAMILIES", "families.absent:F"), ("FEATURES", "quantization.absent:F")]
)
def test_what_cannot_be_imported_is_never_left_out(table, entry, tmp_path, monkeypatch, warnings):
    """Without its family a model would run unlooped, and without its method on inexact scales."""
    damage.write("loop_fp4", tmp_path)
    hf_config(tmp_path)
    monkeypatch.setattr(features, "_not_imported", [])
    monkeypatch.setattr(features, table, (entry,))
    with pytest.raises(ValueError, match=f"could not import {entry}"):
        hf_config(tmp_path, loop_settings={"slices": [[0, 1], [0, 1]]})
    assert f"cannot import {entry}" in warnings.text


def test_minicpm3_keeps_vllms_class_if_it_cannot_register(break_import, tmp_path, warnings):
    families.write_model("minicpm3", tmp_path, num_hidden_layers=1)
    break_import("vllm.reasoning")
    assert hf_config(tmp_path).architectures == ["MiniCPM3ForCausalLM"]
    assert "Tuned path off: latent cache, because the plugin could not register" in warnings.text


@pytest.mark.parametrize("version", ["0.31.2", "0.99.0"])
def test_an_untested_vllm_warns_only_for_our_models(version, llama, monkeypatch, warnings):
    monkeypatch.setattr(vllm, "__version__", version)
    config = engine_config(llama)
    assert config.model_config.architectures == ["LlamaForCausalLM"]
    assert "vllm_loop_plugin_build" not in config.additional_config
    assert "was tested" not in warnings.text
    hf_config(llama, **LOOPED)
    assert f"tested from vLLM 0.32 up to 0.36, and this is {version}" in warnings.text
