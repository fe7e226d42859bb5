"""Each published layout of SenseNova-Loop, unedited and with no flag, against its dense twin."""

from importlib.util import find_spec
from unittest import mock

import pytest
import torch

from tests.support import DEVICE, goldens, oracle, paths, published
from tests.support import quantize as q
from tests.support.configs import engine_config, load_model, single_rank
from tests.support.engine import run_engine
from tests.support.requests import (
    BF16_LIMIT,
    Request,
    assert_match,
    assert_no_noisier,
    distances,
    unequal_prompts,
)

engine, full, cpu, gpu = pytest.mark.engine, pytest.mark.full, pytest.mark.cpu, pytest.mark.gpu
REQUESTS = [*unequal_prompts(90), Request(goldens.IMAGE_PROMPT)]
# Keeps the inputs of FP8 layers, and the cache, in 16 bits.
W8A16 = {
    "kernel_config": {
        "linear_backend_per_quant": {"fp8_w8a8": "marlin", "fp8_block_w8a8": "marlin"}
    },
    "kv_cache_dtype": "bfloat16",
}
# vLLM reads an FP8 cache with FlashAttention 4, even if the CuTe DSL that it needs is missing.
ATTENTION = {} if find_spec("cutlass") else {"attention_config": {"flash_attn_version": 3}}


@engine
@pytest.mark.parametrize(
    ("layout", "args"),
    [
        pytest.param("nvfp4_preview", {}, id="nvfp4_preview"),
        pytest.param("nvfp4_w4a16", {}, id="nvfp4_w4a16"),
        pytest.param("nvfp4_mlp", {}, id="nvfp4_mlp", marks=full),
        pytest.param("awq", {}, id="awq", marks=gpu),
        *(pytest.param(name, W8A16, id=name, marks=gpu) for name in published.FP8_LAYOUTS),
    ],
)
def test_checkpoint_matches_its_twin(layout, args, tmp_path):
    twin = oracle.sensenova(tmp_path, published.WRITERS[layout](tmp_path))
    run = run_engine(tmp_path, REQUESTS, **args)
    assert_match(run.answers, oracle.answer(twin, REQUESTS, tmp_path))
    has_fp4 = layout.startswith(("nvfp4", "mixed"))
    assert ("NVFP4 linear kernels" in paths.considered(run.log)) == has_fp4
    is_ours = layout == "awq" and torch.cuda.get_device_capability() == (9, 0)
    assert ("AWQ kernels" in paths.logged(run.log).on) == is_ours


@engine
@gpu
def test_a_4_bit_head_on_request(tmp_path):
    from benchmarks.head_quality import rounded

    tensors = published.nvfp4_preview(tmp_path)
    exact = oracle.answer(oracle.sensenova(tmp_path, tensors), REQUESTS, tmp_path)
    twin = oracle.sensenova(
        tmp_path, tensors | {"lm_head.weight": rounded(tensors["lm_head.weight"])}
    )
    run = run_engine(tmp_path, REQUESTS, **published.INT4_HEAD)
    assert_match(run.answers, oracle.answer(twin, REQUESTS, tmp_path))
    assert min(distances(run.answers, exact).values()) > BF16_LIMIT


def write_bf16_that_fp8_holds_exactly(folder):
    def quantize(weight):
        tensors, values = q.fp8()(weight)
        values[0, 0] = 448 * tensors["weight_scale"]  # so that vLLM finds the same scale
        return {"weight": values.bfloat16()}, values

    tensors = oracle.read_tensors(goldens.write_case("release", folder))
    stored, dense = q.quantize_tensors(tensors, {"_proj|blocks|merger": quantize})
    q.replace_tensors(folder, stored)
    return dense


@engine
@gpu
@pytest.mark.parametrize(
    ("layout", "noise"),
    [
        ("mixed", {"inputs_of": r"attn\.(?!in_proj_[ab])", "outputs_of": "[qk]_norm|v_proj"}),
        ("fp8_per_tensor", {"inputs_of": "language_model"}),
        ("fp8_blocks", {"inputs_of": r"language_model|visual.*attn"}),
        ("online", {"inputs_of": "layers|visual"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_fp8_inputs_add_only_their_rounding(layout, noise, tmp_path):
    if layout == "online":
        tensors = write_bf16_that_fp8_holds_exactly(tmp_path)
        run = run_engine(tmp_path, REQUESTS, quantization="fp8")
    else:
        tensors = published.WRITERS[layout](tmp_path)
        run = run_engine(tmp_path, REQUESTS, **ATTENTION)
    exact = oracle.sensenova(tmp_path, tensors)
    twins = (exact, oracle.with_fp8_noise(exact, **noise))
    assert_no_noisier(run.answers, *(oracle.answer(twin, REQUESTS, tmp_path) for twin in twins))


def test_fp4_layers_beside_routers_are_spread_over_the_card(tmp_path):
    published.WRITERS["nvfp4_preview"](tmp_path)
    modules = load_model(tmp_path).language_model.model.layers.named_modules()
    methods = [module.quant_method for name, module in modules if name.endswith("gate_up_proj")]
    assert {method.one_block_per_sm for method in methods if hasattr(method, "fp4")} == {True}


@pytest.mark.parametrize("layout", published.FP8_LAYOUTS)
def test_layers_are_fp8_where_the_tensors_are(layout, tmp_path, fp8_left_as_loaded):
    published.WRITERS[layout](tmp_path)
    stored = (
        t
        for name, t in oracle.read_tensors(tmp_path).items()
        if name.endswith("weight") and "mtp" not in name
    )
    with mock.patch("vllm.model_executor.model_loader.base_loader.process_weights_after_loading"):
        model = load_model(tmp_path)  # before a GPU's kernels pad the thin layers
    loaded = (t for name, t in model.named_parameters() if name.endswith("weight"))
    on_disk, in_memory = (
        sum(t.numel() for t in ts if t.dtype == q.E4M3) for ts in (stored, loaded)
    )
    assert in_memory == on_disk > 0


def test_an_fp8_weight_without_its_scale_is_not_taken_as_dense(tmp_path, fp8_left_as_loaded):
    published.fp8_per_tensor(tmp_path)
    tensors, name = oracle.read_tensors(tmp_path), f"{published.LAYERS}.2.mlp.down_proj.weight"
    del tensors[f"{name}_scale"]
    q.replace_tensors(tmp_path, tensors)
    with pytest.raises(ValueError, match=f"{name} is torch.float8_e4m3fn, but has no scale"):
        load_model(tmp_path)


def test_a_repeat_visit_has_its_stored_layers_cache_scales(tmp_path, fp8_left_as_loaded):
    published.mixed(tmp_path)
    visits = load_model(tmp_path).language_model.model.layers
    caches = [visit.self_attn.attn for visit in visits if visit.layer_type == "full_attention"]
    for cache, layer in zip(caches, (3, 3, 7), strict=True):
        expected = pytest.approx(list(published.CACHE_SCALES[layer].values()), rel=0.005)
        assert cache.kv_cache_dtype.startswith("fp8")
        assert [cache._k_scale_float, cache._v_scale_float] == expected
        assert [cache._k_scale.item(), cache._v_scale.item()] == expected


def test_the_awq_embedding_stays_packed_and_is_exact(tmp_path):
    table = published.awq(tmp_path)["model.language_model.embed_tokens.weight"]
    embedding = load_model(tmp_path).language_model.model.embed_tokens
    assert sum(tensor.nbytes for tensor in embedding.parameters()) < 0.55 * table.numel()
    ids = torch.randperm(len(table))
    assert torch.equal(embedding(ids.to(embedding.qweight.device)).cpu(), table[ids].bfloat16())


def test_lora_can_wrap_the_packed_embedding_and_head(tmp_path):
    from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
    from vllm.model_executor.model_loader import get_model

    table = published.awq(tmp_path)["model.language_model.embed_tokens.weight"]
    config = engine_config(
        tmp_path, enable_lora=True, lora_target_modules=["embed_tokens", "lm_head"]
    )
    with single_rank(config):
        model = get_model(vllm_config=config)
        manager = LRUCacheWorkerLoRAManager(config, torch.device(DEVICE), model.embedding_modules)
        manager.create_lora_manager(model, config)
    embedding = model.language_model.model.embed_tokens.base_layer
    assert torch.equal(embedding(torch.arange(5, device=DEVICE)).cpu(), table[:5].bfloat16())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layout": "column_major"}, "embedding.layout is 'column_major'"),
        ({"bits": 8}, "embedding.bits is 8"),
        ({"group_size": 64}, r"embed_tokens.scales has shape \[320, 2\], .* needs \[320, 4\]"),
    ],
)
def test_another_packed_embedding_is_refused(change, message, tmp_path):
    published.awq(tmp_path)
    config = q.read_config(tmp_path)["quantization_config"]
    config["embedding"] |= change
    q.update_config(tmp_path, quantization_config=config)
    with pytest.raises(ValueError, match=message):
        load_model(tmp_path)
