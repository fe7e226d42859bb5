"""`LoopedForCausalLM` in a real engine, against the same layers copied out."""

import json

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tests.support import HAS_GPU, SMOLLM, families, oracle
from tests.support.engine import CHUNKS_OF_64, run_engine
from tests.support.requests import (
    BF16_LIMIT,
    FP32_LIMIT,
    Request,
    assert_match,
    distances,
    unequal_prompts,
)

pytestmark = pytest.mark.engine

REPEAT = {"start": 1, "end": 4, "eval_count": 2}
# It breaks each pattern of layer kinds, repeats the first layer, and skips one.
IRREGULAR = {"slices": [[0, 4], [1, 2], [0, 3], [5, 6]]}
PLANS = dict.fromkeys(families.MODELS, IRREGULAR) | {
    "llama": REPEAT,
    "mistral": {"slices": [[0, 4], [2, 6]]},
    "qwen3": {"start": 0, "end": 6, "eval_count": 2},
    "qwen3_moe": {"slices": [[0, 3], [1, 3], [4, 6]]},  # skips layer 3
    "qwen3_5": REPEAT,
    "qwen3_5_text": {"slices": [[5, 8], [1, 4], [2, 8]]},  # skips layer 0, and starts late
    "gemma3": REPEAT,
}
ON_THE_BACKEND = {"model_impl": "transformers"}
FULL, FULL_ON_CPU = [pytest.mark.full], [pytest.mark.cpu, pytest.mark.full]


def looped(plan):
    return {"architectures": ["LoopedForCausalLM"], "loop_settings": plan}


def run_and_compare(family, folder, **args):
    # 0.32's own Qwen2 gives all layers the same window.
    is_own_qwen2 = family == "qwen2" and not HAS_GPU and "model_impl" not in args
    changes = {"layer_types": None, "use_sliding_window": False} if is_own_qwen2 else {}
    model, plan = families.write_model(family, folder, **changes), PLANS[family]
    requests = unequal_prompts(150, 37) + families.IMAGE_REQUESTS.get(family, [])
    run = run_engine(folder, requests, hf_overrides=looped(plan), **CHUNKS_OF_64, **args)

    assert_match(run.answers, oracle.answer(oracle.copy_out(model, plan), requests, folder))
    unlooped = distances(run.answers, oracle.answer(model, requests, folder))
    assert min(unlooped.values()) > 3 * BF16_LIMIT
    return run, model


@pytest.mark.parametrize(
    "family", [pytest.param(f, marks=() if f in families.COMMON else FULL) for f in families.MODELS]
)
def test_family_matches_transformers(family, tmp_path):
    run, model = run_and_compare(family, tmp_path)
    assert run.weight_bytes <= 1.001 * 2 * model.num_parameters()


@pytest.mark.parametrize(
    ("family", "args"),
    [
        pytest.param("qwen2", ON_THE_BACKEND, marks=pytest.mark.cpu),
        pytest.param("llama", ON_THE_BACKEND | {"enforce_eager": False}, marks=FULL_ON_CPU),
        pytest.param("phi3", ON_THE_BACKEND, marks=FULL_ON_CPU),
        pytest.param("mixtral", ON_THE_BACKEND, marks=FULL),
        pytest.param("gemma3_text", ON_THE_BACKEND, marks=FULL),
        pytest.param("qwen2", {"tensor_parallel_size": 2}, marks=FULL_ON_CPU),
        pytest.param("qwen2", ON_THE_BACKEND | {"tensor_parallel_size": 2}, marks=FULL_ON_CPU),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_family_matches_transformers_with_other_flags(family, args, tmp_path):
    run, _ = run_and_compare(family, tmp_path, **args)
    if "model_impl" in args:
        assert "Using Transformers modeling backend" in run.log


def how_it_runs(llm):
    from vllm.compilation.counter import compilation_counter as counter

    modules = llm.apply_model(lambda model: [base.__module__ for base in type(model).__mro__])[0]
    return modules, counter.num_graphs_seen, counter.num_cudagraph_captured


@pytest.mark.gpu
@pytest.mark.smoke
@pytest.mark.parametrize("family", ["llama", "qwen2", "phi3", "olmo2", "olmo3"])
def test_the_transformers_backend_in_cuda_graphs(family, tmp_path):
    """With no flag: vLLM 0.36 has no other class for these."""
    run, _ = run_and_compare(family, tmp_path, probe=how_it_runs)
    modules, compiled_graphs, cuda_graphs = run.probed
    assert "vllm.model_executor.models.transformers.base" in modules
    assert compiled_graphs > 0
    assert cuda_graphs > 0


@pytest.mark.hub
@pytest.mark.cpu
def test_smollm_matches_transformers_with_its_real_weights():
    plan = {"start": 12, "end": 18, "eval_count": 2}
    text = "The lighthouse keeper climbed the stairs every evening to"
    requests = [Request(AutoTokenizer.from_pretrained(SMOLLM).encode(text), forced_token=260)]
    # `loop_settings` alone selects the loop.
    run = run_engine(SMOLLM, requests, hf_overrides={"loop_settings": plan}, dtype="float32")

    twin = oracle.copy_out(AutoModelForCausalLM.from_pretrained(SMOLLM), plan)
    assert_match(run.answers, oracle.answer(twin, requests), FP32_LIMIT)


def write_eight_bit(folder, config, tensors, dense_layers):
    """W8A8 in compressed-tensors' layout: FP8 for a GPU, INT8 for a CPU."""
    dtype, largest = (torch.float8_e4m3fn, 448) if HAS_GPU else (torch.int8, 127)
    stored = dict(tensors)
    for name, weight in tensors.items():
        if name.endswith("_proj.weight") and int(name.split(".")[2]) not in dense_layers:
            scale = weight.float().abs().amax(1, keepdim=True) / largest
            stored |= {name: (weight / scale).round().to(dtype), f"{name}_scale": scale}
    number = {"num_bits": 8, "type": "float" if HAS_GPU else "int", "symmetric": True}
    scheme = {
        "targets": ["Linear"],
        "weights": number | {"strategy": "channel"},
        "input_activations": number | {"strategy": "token", "dynamic": True},
    }
    quantization = {
        "quant_method": "compressed-tensors",
        "format": f"{number['type']}-quantized",
        "config_groups": {"group_0": scheme},
        "ignore": ["lm_head", *(rf"re:model\.layers\.{layer}\." for layer in dense_layers)],
    }
    folder.mkdir()
    save_file(stored, folder / "model.safetensors")
    config = config.to_dict() | {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_quantized_model_matches_its_copied_out_checkpoint_on_stock(tmp_path):
    families.write_model("qwen3", tmp_path)
    config, tensors = AutoConfig.from_pretrained(tmp_path), oracle.read_tensors(tmp_path)
    visits = oracle.visits_of(REPEAT, 6)
    ours = write_eight_bit(tmp_path / "ours", config, tensors, dense_layers=[2])
    twin = write_eight_bit(
        tmp_path / "twin",
        oracle.copy_out_config(config, visits),
        oracle.copy_out_tensors(tensors, visits),
        dense_layers=[visit for visit, layer in enumerate(visits) if layer == 2],
    )
    # Eager on both sides: rounding to 8 bits magnifies any difference between compilations.
    requests, args = unequal_prompts(90), {"tokenizer": str(tmp_path), "enforce_eager": True}
    run = run_engine(ours, requests, hf_overrides=looped(REPEAT), **args)
    assert_match(run.answers, run_engine(twin, requests, **args).answers)
