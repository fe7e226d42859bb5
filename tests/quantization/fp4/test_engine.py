"""FP4 checkpoints in a real engine, against their dequantized twins in transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import SMOLLM, families, oracle, paths
from tests.support import quantize as q
from tests.support.engine import run_engine
from tests.support.requests import FP32_LIMIT, Request, assert_match, unequal_prompts

pytestmark = pytest.mark.engine


def unequal_scales(dialect):
    return {"k_proj|up_proj": q.nvfp4(dialect, 2.14 * 3e-4), "_proj|lm_head": q.nvfp4(dialect)}


NO_WINDOWS = {"use_sliding_window": False, "layer_types": None}  # vLLM 0.32 would ignore them
# vLLM 0.36 runs Llama and Qwen2 through its Transformers backend, and Qwen3 natively.
CASES = {
    "modelopt": (
        "llama",
        {r"layers\.3\.": None} | unequal_scales("modelopt"),
        q.modelopt_config(ignore=["model.layers.3.*"]),
    ),
    "compressed-nvfp4": (
        "qwen3",
        unequal_scales("compressed"),
        q.compressed_config(q.compressed_group("nvfp4"), ignore=[]),
    ),
    "compressed-mixed": (
        "qwen2",
        {r"0\.self_attn\.o_proj": q.int8, "mlp": q.nvfp4("compressed"), "_proj": q.mxfp4},
        q.compressed_config(
            q.compressed_group("mxfp4"),
            q.compressed_group("nvfp4", ["re:.*mlp.*"], inputs=False),
            q.compressed_group("int8", ["model.layers.0.self_attn.o_proj"]),
        ),
    ),
}


@pytest.mark.parametrize(
    ("case", "args"),
    [
        *(pytest.param(case, {}, id=case) for case in CASES),
        pytest.param(
            "modelopt",
            {"tensor_parallel_size": 2},
            id="tp2",
            marks=[pytest.mark.cpu, pytest.mark.full],
        ),
    ],
)
def test_checkpoint_matches_its_twin(case, args, tmp_path):
    family, rules, config = CASES[case]
    twin = families.write_model(family, tmp_path, **(NO_WINDOWS if family == "qwen2" else {}))
    twin.load_state_dict(q.quantize_folder(tmp_path, rules, config), strict=False)
    requests = unequal_prompts(90, 11)
    run = run_engine(tmp_path, requests, quantization="loop_fp4", **args)
    assert_match(run.answers, oracle.answer(twin, requests))
    assert "NVFP4 linear kernels" in paths.considered(run.log)


@pytest.mark.hub
@pytest.mark.cpu
@pytest.mark.full
def test_smollm_as_the_compressed_tensors_library_writes_it(tmp_path):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import (
        QuantizationConfig,
        apply_quantization_config,
        fake_quantize,
    )
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model, twin = (AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32) for _ in "ab")
    recipe = QuantizationConfig(config_groups={"NVFP4A16": ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(model, recipe)
    for name, layer in model.named_modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            weight, blocks = layer.weight.data, layer.weight.data.unflatten(1, (-1, 16))
            whole = layer.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
            scale, zero = calculate_qparams(*blocks.aminmax(dim=2), scheme.weights, whole)
            layer.weight_scale.data = scale
            rounded = fake_quantize(weight, scale, zero, scheme.weights, global_scale=whole)
            twin.get_submodule(name).weight.data = rounded
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)

    text = "The lighthouse keeper climbed the stairs every evening to"
    requests = [Request(AutoTokenizer.from_pretrained(SMOLLM).encode(text), steps=3)]
    run = run_engine(tmp_path, requests, quantization="loop_fp4", tokenizer=SMOLLM, dtype="float32")
    assert_match(run.answers, oracle.answer(twin, requests), FP32_LIMIT)
