"""FP4 experts in a real engine, against their dequantized twins in transformers."""

import pytest
import torch
import transformers

from tests.support import families, oracle, paths
from tests.support import quantize as q
from tests.support.engine import run_engine
from tests.support.requests import assert_match, unequal_prompts

pytestmark = pytest.mark.engine
cpu, full = pytest.mark.cpu, pytest.mark.full

REQUESTS = unequal_prompts(90, 11)
PLAN = {"start": 1, "end": 4, "eval_count": 2, "scale": 0.5}
TWO_RANKS = {"tensor_parallel_size": 2}


def twin_of(model, tensors, folder):
    model.config.save_pretrained(folder)
    q.replace_tensors(folder, tensors)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.mark.parametrize(
    ("kind", "args"),
    [
        pytest.param("nvfp4", {"hf_overrides": {"loop_settings": PLAN}}, id="nvfp4-looped"),
        pytest.param("mxfp4", {}, id="mxfp4", marks=full),
        pytest.param("mxfp4", TWO_RANKS, id="mxfp4-tp2", marks=[cpu, full]),
        pytest.param(
            "nvfp4", TWO_RANKS | {"enable_expert_parallel": True}, id="nvfp4-ep2", marks=[cpu, full]
        ),
    ],
)
def test_qwen3_moe(kind, args, tmp_path):
    model = families.write_model("qwen3_moe", tmp_path, moe_intermediate_size=160)
    if kind == "nvfp4":
        rules = {"up_proj": q.nvfp4("modelopt", 6.4e-4), "_proj": q.nvfp4("modelopt")}
        config = q.modelopt_config(ignore=["lm_head", "*.mlp.gate"])
    else:
        rules = {"experts": q.mxfp4}
        ignore = ["lm_head", "re:.*self_attn", "re:.*mlp.gate$"]
        config = q.compressed_config(q.compressed_group(kind), ignore=ignore)
    twin = twin_of(model, q.quantize_folder(tmp_path, rules, config), tmp_path / "twin")
    twin = oracle.copy_out(twin, PLAN) if "hf_overrides" in args else twin
    run = run_engine(tmp_path, REQUESTS, quantization="loop_fp4", **args)
    assert_match(run.answers, oracle.answer(twin, REQUESTS))
    assert f"{kind.upper()} expert kernels" in paths.considered(run.log)


def gpt_oss_tensors(kind, stack):
    """[experts, inputs, outputs] -> (the tensors on disk by suffix, the dense stack)."""
    quantizer = q.mxfp4 if kind == "mxfp4" else q.nvfp4("modelopt")
    tensors, values = quantizer(stack.transpose(1, 2).flatten(0, 1))
    tensors = {
        k: t.unflatten(0, (len(stack), -1)) if t.dim() == 2 else t for k, t in tensors.items()
    }
    if kind == "mxfp4":
        blocks = tensors["weight_packed"].unflatten(2, (-1, 16))
        stored = {"_blocks": blocks, "_scales": tensors["weight_scale"]}
    else:
        stored = {f"_{k}": t.transpose(1, 2) if t.dim() else t for k, t in tensors.items()}
        stored[""] = stored.pop("_weight")
    return stored, values.unflatten(0, (len(stack), -1)).transpose(1, 2)


def write_gpt_oss(kind, folder):
    """Returns the model before quantizing, and its twin's tensors."""
    model = families.write_model("gpt_oss", folder)
    dense = oracle.read_tensors(folder)
    stored = dict(dense)
    for name in (name for name in dense if name.endswith(("gate_up_proj", "down_proj"))):
        tensors, dense[name] = gpt_oss_tensors(kind, stored.pop(name))
        stored |= {name + suffix: tensor for suffix, tensor in tensors.items()}
    q.replace_tensors(folder, stored)
    dense_layers = ["*.self_attn", "*.mlp.router", "lm_head"]
    config = {"quant_method": "mxfp4", "modules_to_not_convert": dense_layers}
    config = config if kind == "mxfp4" else q.modelopt_config(ignore=dense_layers)
    q.update_config(folder, quantization_config=config)
    return model, dense


@pytest.mark.parametrize(
    ("kind", "args"),
    [
        pytest.param("mxfp4", {}, id="mxfp4"),
        pytest.param("nvfp4", {}, id="nvfp4", marks=full),
        pytest.param("mxfp4", TWO_RANKS, id="mxfp4-tp2", marks=[cpu, full]),
    ],
)
def test_gpt_oss(kind, args, tmp_path):
    model, dense = write_gpt_oss(kind, tmp_path)
    run = run_engine(tmp_path, REQUESTS, quantization="loop_fp4", **args)
    assert_match(run.answers, oracle.answer(twin_of(model, dense, tmp_path / "twin"), REQUESTS))
