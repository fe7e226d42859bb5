"""The published families with FP8, FP4, an adapter and their parsers."""

import json
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedTokenizerFast

from tests.families.sensenova.test_published import ATTENTION
from tests.support import HAS_GPU, ROOT, looped_llama, oracle, paths, raven
from tests.support import family_goldens as goldens
from tests.support import quantize as q
from tests.support import sensenova_checkpoint as qwen
from tests.support.configs import load_model
from tests.support.engine import run_engine
from tests.support.requests import (
    BF16_LIMIT,
    assert_match,
    assert_no_noisier,
    distances,
    unequal_prompts,
)
from tests.support.server import serve
from tests.test_docs import commands

engine, full, gpu, smoke = (getattr(pytest.mark, m) for m in ("engine", "full", "gpu", "smoke"))
LLAMAS = ("ouro", "nanbeige")
LINEAR = r"_proj|Wqkv|\.fc|\.proj|adapter"
SHORT = {"max_model_len": 256}
REQUESTS = unequal_prompts(90, 11)
# The stored layer of each visit. With more than two passes, FP8's rounding could hide a fault.
VISITS = {
    "ouro": [0, 1] * 2,
    "nanbeige": [0, 1, 2] * 2,
    "huginn": [0, 1, 2, 1, 2, 3],
    "retrofit-llama": [0, 1, 2, 1, 2, 3],
}


def write(name, folder):
    depth = {"ouro": "total_ut_steps", "nanbeige": "num_loops"}.get(name, "mean_recurrence")
    return oracle.read_tensors(goldens.write_case(name, folder, **{depth: 2}))


def expected(name, folder, tensors, requests=REQUESTS):
    model = looped_llama if name in LLAMAS else raven
    return model.answer(name, q.read_config(folder), tensors, requests)


@pytest.mark.parametrize("name", LLAMAS)
def test_the_oracle_gives_the_publishers_outputs(name, tmp_path):
    tensors = oracle.read_tensors(goldens.write_case(name, tmp_path))
    requests, answers = goldens.requests_and_answers(name, "default")
    assert_match(expected(name, tmp_path, tensors, requests), answers, goldens.FP32_LIMIT)


def _to_fp8(x):
    scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-9) / 448
    return (x / scale).to(q.E4M3).float() * scale


def _as_attention_reads(query, *cached):
    if HAS_GPU:
        return [each.to(q.E4M3).float() for each in (query, *cached)]
    # vLLM's CPU kernel does not round. It drops all but three of FP32's 23 bits of mantissa.
    return [query, *((each.view(torch.int32) >> 20 << 20).view(torch.float32) for each in cached)]


class Fp8Noise(TorchFunctionMode):
    """Rounds what an oracle passes to attention and, if asked, to the layers' matrices."""

    def __init__(self, folder, in_linear_layers):
        self.vocabulary, self.in_linear = q.read_config(folder)["vocab_size"], in_linear_layers

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is functional.scaled_dot_product_attention:
            args = _as_attention_reads(*args)
        if self.in_linear and function is torch.Tensor.matmul:
            args = args if args[1].shape[1] == self.vocabulary else (_to_fp8(args[0]), args[1])
        return function(*args, **kwargs or {})


def assert_only_rounded(answers, name, folder, tensors, in_linear_layers):
    with Fp8Noise(folder, in_linear_layers):
        noisy = expected(name, folder, tensors)
    assert_no_noisier(answers, expected(name, folder, tensors), noisy)


def cache_scale(layer):
    return (2 + layer) / 64


def write_fp8(name, folder):
    """FP8 weights, and other cache scales in each layer. Returns the dequantized tensors."""
    write(name, folder)
    config = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    dense = q.quantize_folder(folder, {LINEAR: q.fp8()}, config)
    if name in LLAMAS:
        owners = [f"model.layers.{layer}.self_attn" for layer in range(1 + max(VISITS[name]))]
    else:
        layers = ("prelude.0", "core_block.0", "core_block.1", "coda.0")
        owners = [f"transformer.{layer}.attn" for layer in layers]
    scales = {
        f"{owner}.{kind}_scale": torch.tensor(cache_scale(layer))
        for layer, owner in enumerate(owners)
        for kind in "kv"
    }
    q.replace_tensors(folder, oracle.read_tensors(folder) | scales)
    return dense


def formats(model):
    """The types of the linear layers' weights, and each visit's cache type and scales."""
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.layers.linear import LinearBase

    weights = {each.weight.dtype for each in model.modules() if isinstance(each, LinearBase)}
    visits = model._decoder().layers.modules()
    caches = [
        (each.kv_cache_dtype, each._k_scale_float, float(each._v_scale))
        for each in visits
        if isinstance(each, Attention)
    ]
    return weights, caches


def formats_in_the_engine(llm):
    return llm.apply_model(formats)[0]


def all_in_fp8(name):
    return {q.E4M3}, [("fp8", cache_scale(layer), cache_scale(layer)) for layer in VISITS[name]]


@pytest.mark.parametrize("name", VISITS)
def test_every_visit_has_fp8_weights_and_its_layers_scales(name, tmp_path, fp8_left_as_loaded):
    write_fp8(name, tmp_path)
    assert formats(load_model(tmp_path, kv_cache_dtype="fp8", **SHORT)) == all_in_fp8(name)


@engine
@gpu
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=smoke if n in ("ouro", "huginn") else full) for n in VISITS]
)
def test_fp8_weights_with_an_fp8_cache(name, tmp_path):
    dense = write_fp8(name, tmp_path)
    args = {"kv_cache_dtype": "fp8", "probe": formats_in_the_engine} | ATTENTION | SHORT
    run = run_engine(tmp_path, REQUESTS, **args)
    assert run.probed == all_in_fp8(name)
    assert_only_rounded(run.answers, name, tmp_path, dense, in_linear_layers=True)


@engine
@full
@pytest.mark.skipif(
    not HAS_GPU and torch.backends.cpu.get_cpu_capability() != "AVX512", reason="needs AVX-512"
)
@pytest.mark.parametrize("name", VISITS)
def test_an_fp8_cache(name, tmp_path):
    tensors = write(name, tmp_path)
    args = {"kv_cache_dtype": "fp8", "probe": formats_in_the_engine} | ATTENTION | SHORT
    run = run_engine(tmp_path, REQUESTS, **args)
    assert run.probed[1] == [("fp8", 1, 1)] * len(VISITS[name])
    assert_only_rounded(run.answers, name, tmp_path, tensors, in_linear_layers=False)


@engine
@full
@pytest.mark.parametrize(
    ("name", "dialect", "config"),
    [
        ("ouro", "modelopt", q.modelopt_config()),
        ("nanbeige", "compressed", q.compressed_config(q.compressed_group("nvfp4"))),
    ],
    ids=LLAMAS,
)
def test_nvfp4_weights(name, dialect, config, tmp_path):
    unrounded = write(name, tmp_path)
    rules = {"k_proj|up_proj": q.nvfp4(dialect, 7e-4), "_proj": q.nvfp4(dialect)}
    dense = q.quantize_folder(tmp_path, rules, config)
    run = run_engine(tmp_path, REQUESTS)
    assert "NVFP4 linear kernels" in paths.considered(run.log)
    assert_match(run.answers, expected(name, tmp_path, dense))
    assert (
        max(distances(run.answers, expected(name, tmp_path, unrounded)).values()) > 3 * BF16_LIMIT
    )


def write_adapter(tensors, folder):
    """In PEFT's format, for every projection. Returns the tensors with it merged in."""
    adapter, merged = {}, dict(tensors)
    for key in (key for key in tensors if key.endswith("_proj.weight")):
        rows, columns = tensors[key].shape
        down, up = torch.randn(8, columns) / columns**0.5, 0.1 * torch.randn(rows, 8)
        stem = f"base_model.model.{key.removesuffix('.weight')}"
        adapter |= {f"{stem}.lora_A.weight": down, f"{stem}.lora_B.weight": up}
        merged[key] = tensors[key] + up @ down
    folder.mkdir()
    save_file(adapter, folder / "adapter_model.safetensors")
    targets = sorted({key.split(".")[-3] for key in adapter})
    config = {"r": 8, "lora_alpha": 8, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return merged


@engine
@full
@pytest.mark.parametrize("name", LLAMAS)
def test_an_adapter_acts_on_every_visit(name, tmp_path):
    tensors = write(name, tmp_path)
    merged = write_adapter(tensors, tmp_path / "adapter")
    plain = unequal_prompts(70, decode_only=True)
    requests = [*plain, replace(plain[0], adapter=str(tmp_path / "adapter"))]
    run = run_engine(tmp_path, requests, enable_lora=True, max_lora_rank=8)
    without, adapted = (expected(name, tmp_path, each, plain) for each in (tensors, merged))
    assert_match(run.answers, without + adapted)
    assert min(distances(without, adapted).values()) > 3 * BF16_LIMIT


def documented_commands(*names):
    return commands("vllm serve", [ROOT / f"docs/{name}.md" for name in names])


def test_the_documented_parsers_exist():
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager

    finders = {
        "--reasoning-parser": ReasoningParserManager.get_reasoning_parser,
        "--tool-call-parser": ToolParserManager.get_tool_parser,
    }
    pairs = (pair for words in documented_commands(*LLAMAS) for pair in pairwise(words))
    parsers = [finders[flag](name) for flag, name in pairs if flag in finders]  # each may raise
    assert len(parsers) >= 2


@engine
@full
def test_nanbeiges_command_parses_reasoning_and_a_tool_call(tmp_path):
    write("nanbeige", tmp_path)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=qwen.byte_tokenizer())
    tokenizer.add_tokens(qwen.SPECIAL_TOKENS, special_tokens=True)
    tokenizer.add_tokens(qwen.PLAIN_TOKENS)
    tokenizer.eos_token, tokenizer.chat_template = "<|im_end|>", qwen.CHAT_TEMPLATE
    tokenizer.save_pretrained(tmp_path)
    _, *flags = documented_commands("nanbeige")[0]
    call = "<function=weather>\n<parameter=city>\nLima\n</parameter>\n</function>"
    text = f"I need the weather</think>\n\n<tool_call>\n{call}\n</tool_call>"
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}}
    # Random weights write nothing to parse, so a grammar dictates the text.
    dictated = {"structured_outputs_config": {"enable_in_reasoning": True}}
    with serve(tmp_path, flags=flags, **dictated) as server:
        answer = server.client.chat.completions.create(
            model=server.model,
            messages=[{"role": "user", "content": "Weather in Lima?"}],
            tools=[{"type": "function", "function": {"name": "weather", "parameters": parameters}}],
            logit_bias=dict.fromkeys(tokenizer.encode("</think><tool_call></tool_call>"), 100),
            extra_body={"structured_outputs": {"regex": text.replace("\n", r"\n")}},
        )
    message = answer.choices[0].message
    (function,) = (each.function for each in message.tool_calls)
    assert message.reasoning == "I need the weather"
    assert (function.name, json.loads(function.arguments)) == ("weather", {"city": "Lima"})
