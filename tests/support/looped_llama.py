"""Ouro and Nanbeige4.2 in plain PyTorch, in FP32 and without a cache. The goldens check it."""

import torch
from torch.nn import functional

from tests.support.requests import LogProbs


def _rotate(x, theta):
    """[heads, tokens, size]."""
    half = x.shape[-1] // 2
    angles = torch.arange(x.shape[1])[:, None] * theta ** (-torch.arange(half) / half)
    turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], -1)


def _first_to_leave(outputs, weights, threshold):
    """Each token's output after the first pass by which it has probably left, or the last."""
    chosen, has_left, stays = outputs[-1], torch.tensor(False), 1
    for x in outputs:
        gate = functional.linear(x, *(weights[f"early_exit_gate.{p}"] for p in ("weight", "bias")))
        stays = stays * (1 - gate.sigmoid())
        leaves = (1 - stays >= threshold) & ~has_left
        chosen, has_left = torch.where(leaves, x, chosen), has_left | leaves
    return chosen


def log_probs(name, config, tensors, tokens, on_linear=lambda path, x: None):
    """After each token. `on_linear` sees each linear layer's inputs."""
    weights = {key.removeprefix("model."): each.float() for key, each in tensors.items()}
    size, is_ouro = config["head_dim"], name == "ouro"

    def norm(x, path):
        weight = weights[f"{path}.weight"]
        return functional.rms_norm(x, x.shape[-1:], weight, config["rms_norm_eps"])

    def linear(x, path):
        on_linear(path, x)
        return x @ weights[f"{path}.weight"].T

    def attend(x, layer):
        q, k, v = (linear(x, f"{layer}.self_attn.{part}_proj") for part in "qkv")
        q, k, v = (each.unflatten(1, (-1, size)).transpose(0, 1) for each in (q, k, v))
        q, k = (_rotate(each, config["rope_theta"]) for each in (q, k))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return linear(mixed.transpose(0, 1).flatten(1), f"{layer}.self_attn.o_proj")

    def mlp(x, layer):
        gate, up = (linear(x, f"{layer}.mlp.{part}_proj") for part in ("gate", "up"))
        return linear(functional.silu(gate) * up, f"{layer}.mlp.down_proj")

    x = weights["embed_tokens.weight"][tokens]
    outputs = []
    for _ in range(config["total_ut_steps" if is_ouro else "num_loops"]):
        for layer in (f"layers.{index}" for index in range(config["num_hidden_layers"])):
            for at, sublayer in (("input", attend), ("post_attention", mlp)):
                update = sublayer(norm(x, f"{layer}.{at}_layernorm"), layer)
                x = x + (norm(update, f"{layer}.{at}_layernorm_2") if is_ouro else update)
        x = norm(x, "norm")
        outputs.append(x)
    if config.get("early_exit_threshold", 1) < 1:
        x = _first_to_leave(outputs, weights, config["early_exit_threshold"])
    return linear(x, "lm_head").log_softmax(-1)


def answer(name, config, tensors, requests, tokens=None):
    """`tokens` are those that each request got, where not all were its forced one."""
    answers = []
    for index, request in enumerate(requests):
        new = tokens[index] if tokens else [request.forced_token] * request.steps
        rows = log_probs(name, config, tensors, torch.tensor(request.prompt + new[:-1]))
        prefill, decode = rows.split([len(request.prompt) - 1, request.steps])
        answers.append(LogProbs(prefill if request.has_prefill else None, decode))
    return answers
