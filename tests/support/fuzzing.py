"""Seeded requests with every sampling field of the OpenAI routes, and prompts of edge lengths."""

import asyncio
import random

import httpx

LONGEST = 1024  # the small engine's --max-model-len
_COMMON = {
    "temperature": [0, 1e-7, 0.7, 2],
    "top_p": [1e-9, 0.5, 1],
    "top_k": [-1, 0, 1, 5, 10**6],
    "min_p": [0, 0.1, 1],
    "seed": [0, -1, 7, 2**63 - 1, -(2**63)],
    "n": [1, 2],
    "presence_penalty": [-2, 2],
    "frequency_penalty": [-2, 2],
    "repetition_penalty": [1e-3, 1.5],
    "length_penalty": [0.5],
    "logit_bias": [{"5": 100}, {"5": -100, "319": 1}, {"320": 1}, {}],
    "min_tokens": [0, 1, 2, 100],
    "stop": ["a", ["", "b"], []],
    "stop_token_ids": [[5], [10**6], []],
    "include_stop_str_in_output": [True],
    "ignore_eos": [True],
    "allowed_token_ids": [[5], [0, 319], [320], []],
    "bad_words": [["a"], ["a b", "é"]],
    "prompt_logprobs": [0, 3, -1],
    "logprob_token_ids": [[5, 6], [10**6]],
    "skip_special_tokens": [False],
    "spaces_between_special_tokens": [False],
    "truncate_prompt_tokens": [-1, 1, 5],
    "use_beam_search": [True],
    "echo": [True],
    "stream": [True],
    "return_token_ids": [True],
    "return_tokens_as_token_ids": [True],
    "cache_salt": ["salt"],
    "priority": [0, 1],
    "repetition_detection": [{"max_pattern_size": 2, "min_pattern_size": 1, "min_count": 2}],
    "thinking_token_budget": [0, 1],
    "response_format": [{"type": "json_object"}, {"type": "text"}],
    "structured_outputs": [{"choice": ["yes", "no"]}, {"regex": "[0-9]+"}, {"regex": "("}],
    "vllm_xargs": [{"unknown": 1}],
}
_ROUTES = {
    "completions": _COMMON | {"logprobs": [0, 2], "max_tokens": [0, 1]},
    "chat/completions": _COMMON | {"logprobs": [True], "top_logprobs": [0, 2]},
}
# Around the sizes of a convolution, a DeltaNet chunk, a cache block and the context.
_LENGTHS = [0, 1, 1, 1, 2, 3, 4, 5, 63, 64, 65, 127, 128, 129]


def draw_requests(seed):
    """Each value of each field at least once, among others drawn at random."""
    draw = random.Random(seed)
    routes = {field: list(_ROUTES) for field in _COMMON}
    for route, fields in _ROUTES.items():
        for field, values in fields.items():
            for index, value in enumerate(values):
                if field in routes and routes[field][(index + seed) % 2] != route:
                    continue
                body = {name: draw.choice(fields[name]) for name in draw.sample(list(fields), 2)}
                yield route, _prompt(route, draw.choice(_LENGTHS)) | body | {field: value}
    for length in (1, 257, LONGEST - 1, LONGEST, LONGEST + 1):
        yield "completions", _prompt("completions", length) | {"max_tokens": 1, "seed": length}


def may_leave_no_token(body):
    """vLLM ends such a request with a 500, and goes on."""
    has_grammar = body.keys() & {"structured_outputs", "response_format"}
    return has_grammar and "allowed_token_ids" in body


def _prompt(route, length):
    if route == "completions":
        return {"prompt": [token % 200 for token in range(length)], "max_tokens": 3}
    return {"messages": [{"role": "user", "content": "a" * length}], "max_tokens": 3}


def send(server, requests):
    """Returns each response. A few at a time, so that they share batches."""

    async def send_all():
        options = {"limits": httpx.Limits(max_connections=6), "timeout": 600}
        async with httpx.AsyncClient(base_url=str(server.client.base_url), **options) as client:
            return await asyncio.gather(*(client.post(r, json=body) for r, body in requests))

    return asyncio.run(send_all())
