"""The cases of `tests/data/family-goldens`: their checkpoints, requests and expected answers."""

import json
import zlib
from unittest import mock

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import PreTrainedTokenizerFast

from tests.support import ROOT
from tests.support.engine import answer
from tests.support.requests import LogProbs, Request
from tests.support.sensenova_checkpoint import byte_tokenizer

FOLDER = ROOT / "tests/data/family-goldens"
RAVENS = ("huginn", "retrofit-llama", "retrofit-olmo")
CASES = ("ouro", "nanbeige", *RAVENS)
BF16_LIMIT, FP32_LIMIT = 0.04, 0.003
# All tokens after the first 28 are the same one, so decoding can start after either prefix.
_PREFIXES = (28, 33)


def read_case(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def _llama_shapes(family, config):
    hidden, inner, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    q, kv = (config["head_dim"] * config[f"num_{n}_heads"] for n in ("attention", "key_value"))
    ends = ("", "_2") if family == "ouro" else ("",)
    norms = (f"{at}_layernorm{end}" for at in ("input", "post_attention") for end in ends)
    layer = dict.fromkeys(norms, (hidden,)) | {
        "self_attn.q_proj": (q, hidden),
        "self_attn.k_proj": (kv, hidden),
        "self_attn.v_proj": (kv, hidden),
        "self_attn.o_proj": (hidden, q),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    shapes = {
        "model.embed_tokens.weight": (vocab, hidden),
        "model.norm.weight": (hidden,),
        "lm_head.weight": (vocab, hidden),
    }
    if family == "ouro":
        shapes |= {"model.early_exit_gate.weight": (1, hidden), "model.early_exit_gate.bias": (1,)}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}.weight": shape for name, shape in layer.items()}
    return shapes


def _raven_shapes(family, config):
    hidden, inner, vocab = config["n_embd"], config["intermediate_size"], config["vocab_size"]
    kv = config["head_dim"] * config["num_key_value_heads"]
    layer = {f"norm_{n}.weight": (hidden,) for n in range(1, 5 if family == "huginn" else 3)} | {
        "attn.Wqkv.weight": (hidden + 2 * kv, hidden),
        "attn.proj.weight": (hidden, hidden),
        "mlp.fc.weight": (2 * inner, hidden),
        "mlp.proj.weight": (hidden, inner),
    }
    if config["qk_bias"]:
        layer["attn.qk_bias"] = (2, 1, config["n_heads"], config["head_dim"])
    if family == "retrofit-olmo":
        layer |= {"attn.q_norm.weight": (hidden,), "attn.k_norm.weight": (kv,)}
    shapes = {"wte": (vocab, hidden), "adapter": (hidden, 2 * hidden), "ln_f": (hidden,)}
    shapes = {f"{name}.weight": shape for name, shape in shapes.items()}
    for part in ("prelude", "core_block", "coda"):
        for index in range(config[f"n_layers_in_{part.replace('core', 'recurrent')}"]):
            shapes |= {f"{part}.{index}.{name}": shape for name, shape in layer.items()}
    return {f"transformer.{n}": s for n, s in shapes.items()} | {"lm_head.weight": (vocab, hidden)}


def _draw(name, shape, case):
    """A function of the case's seed and the tensor's name, and exact in BF16."""
    seed = zlib.crc32(f"{case['seed']}/{name}".encode())
    noise = np.random.RandomState(seed).standard_normal(shape)
    if name.endswith("bias"):
        values = 0.5 * noise
    elif len(shape) == 1:
        values = 1 + 0.3 * noise
    else:
        values = noise if "embed_tokens" in name or ".wte." in name else noise / np.sqrt(shape[1])
    for part, factor in case["scales"].items():
        values = values * (factor if part in name else 1)
    return torch.from_numpy(values).bfloat16()


def write_case(name, folder, **changes):
    """With `changes` to the config, the expected answers no longer hold."""
    case = read_case(name)
    case["config"] |= changes
    shapes = (_raven_shapes if name in RAVENS else _llama_shapes)(name, case["config"])
    tensors = {tensor: _draw(tensor, shape, case) for tensor, shape in shapes.items()}
    if name in RAVENS:
        tensors = {tensor: values.float() for tensor, values in tensors.items()}
    if name == "huginn":  # its head is a stored copy, and its rotary table is stored too
        tensors["lm_head.weight"] = tensors["transformer.wte.weight"].clone()
        tensors["freqs_cis"] = torch.zeros(1, 256, 1, case["config"]["head_dim"] // 2, 2)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(case["config"]))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer(), eos_token="<|im_end|>")
    tokenizer.save_pretrained(folder)
    return folder


def requests_and_answers(name, variant):
    """The whole sequence as a prompt, and two prefixes of it that are decoded to its end."""
    stored = load_file(FOLDER / f"{name}.safetensors")
    tokens, rows = stored["tokens"].tolist(), stored[variant]
    lengths = (len(tokens), *_PREFIXES)
    requests = [Request(tokens[:n], len(tokens) - n + 1, forced_token=tokens[-1]) for n in lengths]
    return requests, [LogProbs(rows[: n - 1], rows[n - 1 :]) for n in lengths]


def answers_of_fused_steps(requests, llm):
    """Sends all steps around vLLM's decoder. A CPU then runs the kernels' references."""
    (model,) = llm.apply_model(lambda model: model)
    if model._few_tokens:  # a GPU does so for its decode steps, and has captured them
        return answer(llm, requests)[0]
    model._few_tokens = 1 << 30
    with mock.patch.object(model.model, "forward", side_effect=AssertionError):
        return answer(llm, requests)[0]
