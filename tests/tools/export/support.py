"""What the tests of `export` share, in both environments."""

import os
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import transformers as hf

from tests.support import families, oracle
from tests.support import quantize as q
from tests.support.processes import in_own_process
from tests.support.requests import FP32_LIMIT, assert_match, unequal_prompts
from vllm_loop_plugin.tools.export import pipeline

# It scales a first visit and repeats, skips a layer, and breaks any pattern of kinds.
PLAN = {"slices": [[0, 2, 0.5], [2, 4], [1, 4, 0.25], [5, 6]]}
UNSCALED = {"slices": [each[:2] for each in PLAN["slices"]]}
REQUESTS = unequal_prompts(70)
_REMOTE_CODE = """
import transformers as hf
class Config(hf.LlamaConfig):
    model_type = "own"
class Base(hf.LlamaModel):
    config_class = Config
class OwnForCausalLM(hf.LlamaForCausalLM):
    config_class = Config
"""


def export(model, out, plan=PLAN, **options):
    given = plan and SimpleNamespace(loop_settings=lambda _: plan)
    return pipeline.export(str(model), out, given, MagicMock(), **options)


def in_transformers(model_class, folder, requests):
    model, keys = model_class.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(keys.values()), keys
    return oracle.answer(model, requests, folder)


def assert_exact(model, source, out, plan=PLAN):
    """The plan's scales are powers of two, so the weights are not rounded."""
    export(source, out, plan, expand=True)
    got = in_transformers(type(model), out, REQUESTS)
    assert_match(got, oracle.answer(oracle.copy_out(model, plan), REQUESTS), FP32_LIMIT)
    return got


def assert_exact_for(names, tmp_path):
    for name in names:
        source = tmp_path / name
        assert_exact(families.write_model(name, source), source, source.with_suffix(".out"))


def write_with_remote_code(folder):
    """Only its own code knows its type."""
    families.write_model("llama", folder)
    (folder / "own.py").write_text(_REMOTE_CODE)
    classes = {
        "AutoConfig": "Config",
        "AutoModel": "Base",
        "AutoModelForCausalLM": "OwnForCausalLM",
    }
    auto_map = {auto: f"own.{name}" for auto, name in classes.items()}
    q.update_config(folder, model_type="own", architectures=["OwnForCausalLM"], auto_map=auto_map)


def assert_refused_without_the_plugin(tmp_path):
    """Each way in opens the source, so only the export's guard can be what stops it."""
    llama, qwen, remote = (tmp_path / name for name in ("llama", "qwen", "remote"))
    families.write_model("llama", llama)
    families.write_model("qwen3_5", qwen)
    write_with_remote_code(remote)
    ways = [(llama, way, {}) for way in ("AutoModelForCausalLM", "AutoModel", "pipeline", "vllm")]
    ways += [(llama, way, {}) for way in ("LlamaForCausalLM", "LlamaModel", "MistralForCausalLM")]
    ways += [(llama, "vllm", {"model_impl": impl}) for impl in ("vllm", "transformers")]
    ways += [(llama, "vllm", {"hf_overrides": {"architectures": ["LlamaForCausalLM"]}})]
    ways += [(qwen, f"Qwen3_5{way}", {}) for way in ("ForConditionalGeneration", "ForCausalLM")]
    ways += [(qwen, "AutoModelForImageTextToText", {})]
    trust = {"trust_remote_code": True}
    ways += [(remote, way, trust) for way in ("AutoModelForCausalLM", "vllm")]
    for source in (llama, qwen, remote):
        export(source, source.with_suffix(".out"), trust_remote_code=source is remote)
    environment = os.environ | {"VLLM_PLUGINS": "", "HF_MODULES_CACHE": str(tmp_path / "modules")}
    environment["VLLM_TARGET_DEVICE"] = "cpu"
    results, _ = in_own_process(_try_all, (ways,), environment)
    for way, (of_source, of_export) in zip(ways, results, strict=True):
        assert of_source is None, way
        assert "vllm-loop-plugin" in (of_export or ""), (way, of_export)


def _try_all(ways):
    return [[_error(f, *way) for f in (each, each.with_suffix(".out"))] for each, *way in ways]


def _error(folder, way, options):
    from vllm.engine.arg_utils import EngineArgs

    try:
        if way == "vllm":
            EngineArgs(str(folder), **options).create_model_config()
        elif way == "pipeline":
            hf.pipeline("text-generation", str(folder), device="cpu")
        else:
            getattr(hf, way).from_pretrained(folder, **options)
    except Exception as error:
        return str(error)
    return None
