"""`inspect` refuses exactly the checkpoints that a real load refuses, and finds the same cache."""

import functools
import re
from unittest import mock

import pytest
import torch
import transformers as hf
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models import registry

from tests.quantization.fp4.test_experts_engine import write_gpt_oss
from tests.support import families, family_goldens, goldens, nunchaku, oracle, published
from tests.support import quantize as q
from tests.support.configs import TRANSFORMERS_BACKEND, engine_config, single_rank
from tests.support.sensenova_checkpoint import byte_tokenizer
from vllm_loop_plugin.base import compat
from vllm_loop_plugin.checkpoint.reader import Checkpoint
from vllm_loop_plugin.quantization.svdquant.format import Scheme
from vllm_loop_plugin.tools.inspect.report import inspect_model

pytestmark = pytest.mark.usefixtures("fp8_left_as_loaded")

PLAN = {"slices": [[0, 4], [1, 4], [5, 6]]}
_MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
# Families that the plugin leaves to vLLM, with what their configs need beside the usual sizes.
UPSTREAM = {
    **{name: {} for name in ("Cohere", "Gemma2", "Glm4", "Granite", "Olmo2", "Phi3", "Starcoder2")},
    "DeepseekV3": _MOE
    | {"num_key_value_heads": 4, "n_routed_experts": 4, "n_group": 1, "topk_group": 1}
    | {"first_k_dense_replace": 1, "q_lora_rank": 64, "topk_method": "noaux_tc"},
    "FalconH1": {"mamba_d_ssm": 256, "mamba_n_heads": 4},
    "Mamba2": {"num_heads": 8, "n_groups": 1},
    "Mixtral": {"num_local_experts": 4},
    "OPT": {"ffn_dim": 512},
    "Qwen3Next": _MOE | {"num_experts": 4, "layer_types": ["linear_attention", "full_attention"]},
}


def write_upstream(name, folder):
    model_class = getattr(hf, f"{name}ForCausalLM")
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    sizes = families.SIZES | tokens | {"num_hidden_layers": 2} | UPSTREAM[name]
    model_class(model_class.config_class(**sizes)).bfloat16().save_pretrained(folder)
    hf.PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer()).save_pretrained(folder)


def write_looped(family, folder):
    families.write_model(family, folder)
    q.update_config(folder, loop_settings=PLAN)


def quantized(quantizer, config, family="qwen3", layers="_proj", module=q):
    def write(folder):
        families.write_model(family, folder, num_hidden_layers=2)
        module.quantize_folder(folder, {layers: quantizer}, config)

    return write


def compressed(name, **more):
    return q.compressed_config(q.compressed_group(name), **more)


def with_nunchaku(scheme, **config):
    return quantized(nunchaku.quantizer(scheme, 32), config, module=nunchaku)


_ONLY_EXPERTS = compressed("mxfp4", ignore=["lm_head", "re:.*self_attn", "re:.*mlp.gate$"])
WRITERS = {
    "sensenova": functools.partial(goldens.write_case, "release"),
    **{f"sensenova-{name}": write for name, write in published.WRITERS.items()},
    **{f"looped-{name}": functools.partial(write_looped, name) for name in families.COMMON},
    **{name: functools.partial(write_upstream, name) for name in UPSTREAM},
    **{name: functools.partial(family_goldens.write_case, name) for name in family_goldens.CASES},
    "minicpm3": functools.partial(families.write_model, "minicpm3", num_hidden_layers=2),
    "modelopt-nvfp4": quantized(q.nvfp4("modelopt"), q.modelopt_config()),
    "compressed-nvfp4": quantized(q.nvfp4("compressed"), compressed("nvfp4")),
    "compressed-mxfp4": quantized(q.mxfp4, compressed("mxfp4")),
    "compressed-int8": quantized(q.int8, compressed("int8")),
    "mxfp4-experts": quantized(q.mxfp4, _ONLY_EXPERTS, "qwen3_moe", "experts"),
    "gpt-oss": functools.partial(write_gpt_oss, "mxfp4"),
    "svdquant-int4": with_nunchaku(Scheme.INT4),
    "svdquant-nvfp4": with_nunchaku(Scheme.NVFP4, precision="nvfp4"),
    "nunchaku-awq": with_nunchaku(Scheme.AWQ, awq_layers=["re:.*"]),
}
QUICK = ("looped-llama", "modelopt-nvfp4")


def damaged(tensors):
    """Yields the tensors with one fault at a time, all in the second layer."""
    names = sorted(n for n in tensors if re.search(r"(?<!mtp)\.(layers|core_block)\.1\.", n))
    largest = max(names, key=lambda name: tensors[name].numel())
    norm = next(name for name in names if "norm" in name)
    shard = next((name for name in reversed(names) if re.search("[kv]_proj", name)), names[-1])
    for name in dict.fromkeys((largest, norm, shard)):
        yield f"no {name}", {key: tensor for key, tensor in tensors.items() if key != name}
    yield f"half of {largest}", tensors | {largest: tensors[largest].chunk(2)[0].clone()}
    yield "one more", tensors | {norm.replace("norm", "other"): tensors[norm].clone()}


def load(folder, command):
    """The bytes of one token's cache after a real load, or the error that the load raises."""
    flags = {"quantization": "loop_fp4"} if "loop_fp4" in command else {}
    try:
        config = engine_config(folder, max_model_len=256, **flags)
        with single_rank(config):
            get_model(vllm_config=config)
            specs = compat.kv_cache_specs(config).values()
    except Exception as error:
        return error
    return sum(s.real_page_size_bytes // s.block_size for s in specs if hasattr(s, "dtype"))


def inspect(folder):
    with mock.patch(f"{TRANSFORMERS_BACKEND}._decorate_cls_for_torch_compile"):
        return inspect_model(str(folder), {})


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.full) for n in WRITERS]
)
def test_the_verdict_is_the_loaders(name, tmp_path):
    WRITERS[name](tmp_path)
    report = inspect(tmp_path)
    assert (report.problems, report.warnings) == ([], [])
    assert load(tmp_path, report.command) == report.cache_bytes_per_token
    refusals = 0
    whole = {name: tensor.clone() for name, tensor in oracle.read_tensors(tmp_path).items()}
    for fault, tensors in damaged(whole):
        q.replace_tensors(tmp_path, tensors)
        found, loaded = inspect(tmp_path), load(tmp_path, report.command)
        is_refused = isinstance(loaded, Exception)
        assert bool(found.problems) == is_refused, (fault, loaded)
        # The only warning is for damage that the loader overlooks, and it names the tensor.
        for warning in found.warnings:
            assert not is_refused, (fault, warning)
            assert warning.startswith("vLLM would load it without an error")
            assert fault.split()[-1] in warning
        if is_refused and "The checkpoint lacks" in str(loaded):
            assert found.problems[0] in str(loaded)
        refusals += is_refused
    assert refusals


_MX = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
_QUARK = {
    "exclude": ["lm_head", "re:.*gate$"],
    "export": {"kv_cache_group": [], "pack_method": "reorder"},
    "layer_quant_config": {},
    "layer_type_quant_config": {},
    "global_quant_config": {
        "weight": _MX | {"is_dynamic": False},
        "input_tensors": _MX | {"is_dynamic": True},
    },
}
# Formats that a CPU engine may be unable to load: the config, and the tensors of an [n, k] layer.
GPU_FORMATS = {
    "quark": (
        _QUARK,
        lambda n, k: {
            "weight": torch.zeros(n, k // 2, dtype=torch.uint8),
            "weight_scale": torch.zeros(n, k // 32, dtype=torch.uint8),
        },
    ),
    "fp8": (
        {"activation_scheme": "static", "ignored_layers": ["model.layers.0.mlp.gate"]},
        lambda n, k: {
            "weight": torch.zeros(n, k, dtype=torch.float8_e4m3fn),
            "weight_scale": torch.ones(()),
            "input_scale": torch.ones(()),
        },
    ),
    "awq": (
        {"bits": 4, "group_size": 128, "zero_point": True, "modules_to_not_convert": ["mlp.gate"]},
        lambda n, k: {
            "qweight": torch.zeros(k, n // 8, dtype=torch.int32),
            "qzeros": torch.zeros(k // 128, n // 8, dtype=torch.int32),
            "scales": torch.ones(k // 128, n, dtype=torch.float16),
        },
    ),
    "gptq": (
        {"bits": 4, "group_size": 128, "desc_act": False, "sym": True},
        lambda n, k: {
            "qweight": torch.zeros(k // 8, n, dtype=torch.int32),
            "qzeros": torch.zeros(k // 128, n // 8, dtype=torch.int32),
            "scales": torch.ones(k // 128, n, dtype=torch.float16),
        },
    ),
}


def write_moe(method, folder, is_looped):
    config, layer = GPU_FORMATS[method]
    families.write_model("qwen3_moe", folder, num_hidden_layers=1)
    tensors = oracle.read_tensors(folder)
    for name in [name for name in tensors if "_proj" in name]:
        parts = layer(*tensors.pop(name).shape)
        tensors |= {name.removesuffix("weight") + kind: t for kind, t in parts.items()}
    q.replace_tensors(folder, tensors)
    q.update_config(folder, quantization_config={"quant_method": method} | config)
    if is_looped:
        q.update_config(folder, loop_settings={"slices": [[0, 1], [0, 1]]})
    return tensors


def test_gptq_experts_may_have_biases_that_the_model_lacks(tmp_path):
    tensors = write_moe("gptq", tmp_path, is_looped=True)
    for name in [name for name in tensors if ".experts." in name and name.endswith(".scales")]:
        tensors[name.removesuffix("scales") + "bias"] = tensors[name][0].clone()
    q.replace_tensors(tmp_path, tensors)
    # With headers alone, any bias would pass as one of zeros.
    with mock.patch.object(Checkpoint, "headers", lambda _, files: tensors if files else {}):
        report = inspect(tmp_path)
    assert (report.problems, report.warnings) == ([], [])


@pytest.mark.parametrize("is_looped", [False, True])
@pytest.mark.parametrize("method", GPU_FORMATS)
def test_a_sound_moe_model_in_a_format_of_vllms_is_clean(method, is_looped, tmp_path):
    write_moe(method, tmp_path, is_looped)
    report = inspect(tmp_path)
    assert (report.problems, report.warnings) == ([], [])
    assert report.weight_bytes == pytest.approx(sum(report.formats.values()), rel=0.03)


def _without_tower(folder):
    write_looped("qwen3_5", folder)
    return {n: t for n, t in oracle.read_tensors(folder).items() if "visual" not in n}


def _nested_names(folder):
    write_looped("qwen3_5", folder)
    tensors = oracle.read_tensors(folder)
    return {n.replace("language_model.", "language_model." * 3): t for n, t in tensors.items()}


def _leaked_buffer(folder):
    WRITERS["modelopt-nvfp4"](folder)
    name = "model.layers.0.mlp.down_proj.weight_quantizer._double_scale"
    return oracle.read_tensors(folder) | {name: torch.tensor(1.0)}


def _scales_as_bytes(folder):
    WRITERS["modelopt-nvfp4"](folder)
    tensors = oracle.read_tensors(folder)
    return {n: t.view(torch.uint8) if n.endswith("weight_scale") else t for n, t in tensors.items()}


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (_without_tower, "--language-model-only"),
        (_nested_names, "language_model.language_model"),
        (_leaked_buffer, "weight_quantizer"),
        (_scales_as_bytes, "weight_scale is torch.uint8"),
    ],
)
def test_a_fault_of_another_tools_export_is_named(write, cause, tmp_path):
    q.replace_tensors(tmp_path, write(tmp_path))
    (problem,) = inspect(tmp_path).problems
    assert cause in problem


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quantization_config": {"quant_method": "unheard-of"}}, "unheard-of"),
        ({"quantization": {"group_size": 16, "bits": 4}}, "MLX"),
    ],
)
def test_a_format_that_vllm_lacks_is_named(config, cause, tmp_path):
    families.write_model("llama", tmp_path, num_hidden_layers=1)
    q.update_config(tmp_path, **config)
    (problem,) = inspect(tmp_path).problems
    assert cause in problem


def test_what_needs_a_device_is_null_with_the_reason(tmp_path):
    families.write_model("qwen3", tmp_path, num_hidden_layers=1)
    error = NotImplementedError("Sparse Attention is not supported on CPU.")
    with mock.patch("vllm.model_executor.models.qwen3.Qwen3Attention", side_effect=error):
        report = inspect(tmp_path)
    assert (report.problems, report.weight_bytes, report.cache_bytes_per_token) == ([], None, None)
    assert (report.stored_layers, str(error) in report.warnings[0]) == (1, True)


def test_a_scheme_that_vllm_has_not_implemented_is_a_problem(tmp_path):
    families.write_model("llama", tmp_path, num_hidden_layers=1)
    six_bits = {"num_bits": 6, "type": "int", "symmetric": True, "strategy": "tensor"}
    group = {"targets": ["Linear"], "weights": six_bits, "input_activations": six_bits}
    group["format"] = "int-quantized"
    q.update_config(tmp_path, quantization_config=q.compressed_config(group))
    (problem,) = inspect(tmp_path).problems
    assert "scheme" in problem


def test_a_multimodal_model_needs_its_processor(tmp_path):
    write_looped("qwen3_5", tmp_path)
    for file in tmp_path.glob("*processor_config.json"):
        file.unlink()
    (problem,) = inspect(tmp_path).problems
    assert "has no preprocessor_config.json" in problem


@pytest.mark.parametrize(
    "family",
    [pytest.param(f, marks=() if f == "qwen3" else pytest.mark.full) for f in families.COMMON],
)
def test_a_tensor_that_vllm_would_not_miss_is_named(family, tmp_path):
    families.write_model(family, tmp_path)
    report = inspect(tmp_path)
    assert (report.problems, report.warnings) == ([], [])
    tensors = oracle.read_tensors(tmp_path)
    del tensors[min(name for name in tensors if name.endswith("up_proj.weight"))]
    q.replace_tensors(tmp_path, tensors)
    report = inspect(tmp_path)
    assert "up_proj.weight" in "".join(report.problems + report.warnings)


def test_no_engine_reads_what_inspect_found_on_the_cpu_platform(tmp_path, monkeypatch):
    families.write_model("llama", tmp_path / "model", num_hidden_layers=1)
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    registry._try_inspect_model_cls.cache_clear()
    assert inspect(tmp_path / "model").problems == []
    assert list(tmp_path.glob("cache/modelinfos/*")) == []
