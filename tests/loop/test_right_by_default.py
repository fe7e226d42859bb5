"""Plans, scales and figures that must not be dropped without a word. No engine starts."""

import json
import re
import shlex

import pytest
from vllm import SamplingParams
from vllm.config import ModelConfig, VllmConfig
from vllm.v1.metrics.perf import ExecutionContext, ModelMetrics

import vllm_loop_plugin
from tests.support import ROOT, damage, families, oracle
from tests.support import quantize as q
from tests.support.configs import engine_config
from vllm_loop_plugin.tools.inspect.report import inspect_model

PLAN = {"start": 1, "end": 4, "eval_count": 2}


@pytest.fixture
def llama(tmp_path):
    vllm_loop_plugin.register()
    families.write_model("llama", tmp_path)
    return tmp_path


@pytest.mark.parametrize("kind", ["looped", "minicpm3"])
def test_fp4_weights_get_exact_scales_unless_a_flag_names_a_method(kind, tmp_path):
    damage.write(kind, tmp_path)
    q.quantize_folder(tmp_path, {"_proj": q.nvfp4("modelopt")}, q.modelopt_config())
    flags = damage.FLAGS[kind]
    assert ModelConfig(str(tmp_path), **flags).quantization == "loop_fp4"
    named = ModelConfig(str(tmp_path), quantization="modelopt_fp4", **flags)
    assert named.quantization == "modelopt_fp4"


@pytest.mark.parametrize("model_type", ["llama", "granite"])
@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"loop_setting": PLAN}, "Did you mean 'loop_settings'"),
        ({"loopSettings": {"start": 1, "end": 4}}, "Did you mean 'loop_settings'"),
        ({"loop_config": {"start": 1, "end": 4, "count": 2}}, "Did you mean 'loop_settings'"),
        ({"lop_settings": {"start": 1, "end": 4}}, "Did you mean 'loop_settings'"),
        ({"loop": PLAN}, "Did you mean 'loop_settings'"),
        ({"merge": {"slices": [[0, 4], [2, 6]]}}, "Did you mean 'loop_settings'"),
        (PLAN, "eval_count is 2, .*Put it inside 'loop_settings'"),
        ({"slices": [[0, 4], [2, 6]]}, "Put it inside 'loop_settings'"),
        ({"task_specific_params": {"loop_settings": PLAN}}, "Move it to the top level"),
        ({"architecture": ["LoopedForCausalLM"]}, "Did you mean 'architectures'"),
    ],
    ids=lambda value: "" if isinstance(value, str) else next(iter(value)),
)
def test_a_stray_plan_in_config_json(keys, message, model_type, llama):
    q.update_config(llama, model_type=model_type, **keys)
    with pytest.raises(ValueError, match=message):
        ModelConfig(str(llama))
    assert re.search(message, *inspect_model(str(llama), {}, None, None).problems)


def test_a_trainers_own_keys_are_left_alone(llama):
    merge = {"slices": [{"sources": [{"model": "a", "layer_range": [0, 4]}]}]}
    q.update_config(llama, mergekit=merge, start=1, end=4, eval_steps=5, rope_settings={"a": 1})
    q.update_config(llama, log_settings={"level": "info"}, lookup_settings={"a": 1})
    trainer = {"val_count": 100, "eval_count": 3, "mhc": {"streams": 4}}
    q.update_config(llama, training=trainer, val_count=1, extra={"mhc": True, "end": 2})
    assert ModelConfig(str(llama)).architectures == ["LlamaForCausalLM"]


def test_a_plan_in_config_json_beside_mistrals_own_files(tmp_path):
    families.write_model("mistral", tmp_path)
    sizes = {"dim": 256, "n_layers": 6, "head_dim": 64, "hidden_dim": 512, "n_heads": 4}
    sizes |= {"n_kv_heads": 2, "vocab_size": 320, "norm_eps": 1e-5, "max_position_embeddings": 64}
    (tmp_path / "params.json").write_text(json.dumps(sizes))
    (tmp_path / "model.safetensors").rename(tmp_path / "consolidated.safetensors")
    q.update_config(tmp_path, loop_settings=PLAN)
    config = ModelConfig(str(tmp_path), skip_tokenizer_init=True)
    assert config.hf_config.model_type == "transformer"
    assert config.architectures == ["MistralForCausalLM", "LoopedForCausalLM"]


@pytest.mark.parametrize("where", ["override", "file"])
def test_the_command_of_inspect_names_the_loop_so_that_stock_vllm_stops(where, llama):
    if where == "file":
        q.update_config(llama, loop_settings=PLAN)
    overrides = {"loop_settings": PLAN} if where == "override" else {}
    words = shlex.split(inspect_model(str(llama), overrides, None, None).command)
    flags = dict(zip(words[3::2], words[4::2], strict=True))
    given = json.loads(flags["--hf-overrides"])
    assert (flags["--model-impl"], given["architectures"]) == ("vllm", ["LoopedForCausalLM"])
    config = ModelConfig(str(llama), model_impl="vllm", hf_overrides=given)
    assert config.hf_config.loop_settings == PLAN


def test_so_does_each_command_and_example_that_is_shown():
    pages = "\n".join(page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    shown = re.findall(r"^vllm serve .*", pages.replace("\\\n", ""), re.M)
    shown += [example.read_text() for example in ROOT.glob("examples/*.py")]
    loops = [text for text in shown if "loop_settings" in text]
    assert len(loops) >= 3
    assert all(re.search(r"model.impl\W+vllm", t) and "LoopedForCausalLM" in t for t in loops)


@pytest.mark.parametrize("key", ["loop_pases", "loop_settings", "eval_count", "Slices"])
def test_loop_settings_in_sampling_parameters(key, llama):
    looped = ModelConfig(str(llama), hf_overrides={"loop_settings": PLAN})
    with pytest.raises(Exception, match=f"sets '{key}', but the plan is fixed"):
        SamplingParams(extra_args={key: 2}).verify(looped, None, None, None)
    SamplingParams(extra_args={"temperature_decay": 2}).verify(looped, None, None, None)
    SamplingParams(extra_args={key: 2}).verify(ModelConfig(str(llama)), None, None, None)


def figures(folder, **args):
    metrics = ModelMetrics(engine_config(folder, enable_mfu_metrics=True, **args))
    step = ExecutionContext.from_single_request(100, 300, is_prefill=True)
    return metrics.get_num_flops_breakdown(step), metrics.get_read_bytes_breakdown(step)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_moe"])
def test_utilisation_is_that_of_the_model_copied_out(family, tmp_path, warnings):
    model, twin = families.write_model(family, tmp_path), tmp_path / "twin"
    config = oracle.copy_out(model, PLAN).config
    config.architectures = [type(model).__name__]
    config.save_pretrained(twin)
    looped = figures(tmp_path, hf_overrides={"loop_settings": PLAN})
    assert looped == figures(twin, skip_tokenizer_init=True) != figures(tmp_path)
    assert "mfu" not in warnings.text


def test_utilisation_counts_layers_in_4_bits(llama):
    flops, dense_bytes = figures(llama)
    q.quantize_folder(llama, {"_proj": q.nvfp4("modelopt")}, q.modelopt_config())
    packed_flops, packed_bytes = figures(llama, quantization="loop_fp4")
    assert packed_flops == flops
    assert 4 * packed_bytes["attn.qkv_weight"] == dense_bytes["attn.qkv_weight"]


def test_a_change_in_vllms_estimates_stops_only_those_who_ask_for_them(llama, monkeypatch):
    looped = {"hf_overrides": {"loop_settings": PLAN}}
    engine_config(llama)  # vLLM loads its plugins once
    monkeypatch.setattr(VllmConfig, "__post_init__", VllmConfig.__post_init__)  # to restore it
    monkeypatch.delattr("vllm.v1.metrics.perf._QUANT_WEIGHT_BYTE_SIZE")
    vllm_loop_plugin.register()
    assert "LoopedForCausalLM" in engine_config(llama, **looped).model_config.architectures
    assert engine_config(llama, enable_mfu_metrics=True).observability_config.enable_mfu_metrics
    with pytest.raises(ValueError, match="remove --enable-mfu-metrics"):
        engine_config(llama, enable_mfu_metrics=True, **looped)
