"""Huginn and its retrofits in plain PyTorch, in FP32 and without a cache. The goldens check it."""

import torch
from torch.nn import functional
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from tests.support.requests import LogProbs


def _rotate(x, config, is_huginn):
    """[heads, tokens, size]."""
    rope = {"rope_theta": config["rope_base" if is_huginn else "rope_theta"]}
    rope |= config.get("rope_scaling") or {"rope_type": "default"}
    rotary = LlamaRotaryEmbedding(LlamaConfig(head_dim=x.shape[-1], rope_parameters=rope))
    angles = torch.arange(x.shape[1])[:, None] * rotary.inv_freq
    pairs = (x[..., ::2], x[..., 1::2]) if is_huginn else x.chunk(2, -1)
    turned = torch.complex(*pairs) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], -1)  # q and k share this order, so it is free


def log_probs(name, config, tensors, tokens, state=None, on_linear=lambda path, x: None):
    """After each token. `state` is the core's initial one, and zero by default.

    `on_linear` sees each linear layer's inputs.
    """
    weights = {key.removeprefix("transformer."): each.float() for key, each in tensors.items()}
    hidden, size, is_huginn = config["n_embd"], config["head_dim"], name == "huginn"

    def norm(x, path):
        return functional.rms_norm(x, x.shape[-1:], weights[f"{path}.weight"], config["norm_eps"])

    def linear(x, path):
        on_linear(path, x)
        return x @ weights[f"{path}.weight"].T

    def attend(x, layer):
        kv = size * config["num_key_value_heads"]
        q, k, v = linear(x, f"{layer}.attn.Wqkv").split([hidden, kv, kv], -1)
        if config["qk_bias"]:
            q_bias, k_bias = weights[f"{layer}.attn.qk_bias"].flatten(1)
            q, k = q + q_bias, k + k_bias
        if name == "retrofit-olmo":
            q, k = norm(q, f"{layer}.attn.q_norm"), norm(k, f"{layer}.attn.k_norm")
        q, k, v = (each.unflatten(1, (-1, size)).transpose(0, 1) for each in (q, k, v))
        q, k = (_rotate(each, config, is_huginn) for each in (q, k))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return linear(mixed.transpose(0, 1).flatten(1), f"{layer}.attn.proj")

    def mlp(x, layer):
        gate, up = linear(x, f"{layer}.mlp.fc").chunk(2, -1)
        return linear(functional.silu(gate) * up, f"{layer}.mlp.proj")

    def run(x, part, count):
        for layer in (f"{part}.{index}" for index in range(config[f"n_layers_in_{count}"])):
            for number, sublayer in enumerate((attend, mlp), 1):
                if is_huginn:
                    x = x + sublayer(norm(x, f"{layer}.norm_{2 * number - 1}"), layer)
                    x = norm(x, f"{layer}.norm_{2 * number}")
                elif name == "retrofit-olmo":
                    x = x + norm(sublayer(x, layer), f"{layer}.norm_{number}")
                else:
                    x = x + sublayer(norm(x, f"{layer}.norm_{number}"), layer)
        return x

    embedded = weights["wte.weight"][tokens] * config["init_values"]["embed_scale"]
    injected = run(embedded, "prelude", "prelude")
    x = torch.zeros_like(injected) if state is None else state
    for _ in range(config["mean_recurrence"]):
        x = run(linear(torch.cat([x, injected], -1), "adapter"), "core_block", "recurrent_block")
    x = run(norm(x, "ln_f") if is_huginn else x, "coda", "coda")
    return linear(norm(x, "ln_f"), "lm_head").log_softmax(-1)


def answer(name, config, tensors, requests, state_of=lambda tokens: None):
    answers = []
    for request in requests:
        tokens = torch.tensor(request.prompt + [request.forced_token] * (request.steps - 1))
        rows = log_probs(name, config, tensors, tokens, state_of(tokens))
        prefill, decode = rows.split([len(request.prompt) - 1, request.steps])
        answers.append(LogProbs(prefill if request.has_prefill else None, decode))
    return answers
