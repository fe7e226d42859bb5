"""`vllm serve`, asked by the official client."""

import asyncio
import base64
import io
import json
import random
import re
import subprocess
import sys
import time

import httpx
import openai
import pytest
from transformers import AutoTokenizer

from tests.support import HAS_GPU, ROOT, families, fuzzing, goldens, oracle, published
from tests.support import quantize as q
from tests.support.requests import Request, sample_image
from tests.support.server import serve

pytestmark = [pytest.mark.engine, pytest.mark.xdist_group("server")]

PLAN = {"start": 1, "end": 4, "eval_count": 2}
QUESTION = "What is this?"
TURN = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
PARSERS = {
    "reasoning_parser": "qwen3",
    "enable_auto_tool_choice": True,
    "tool_call_parser": "qwen3_coder",
    # Random weights write nothing to parse, so a grammar dictates the reasoning too.
    "structured_outputs_config": {"enable_in_reasoning": True},
}
OUR_KERNELS = "route_few|merge_and_project|read_and_norm|merge_and_average|look_up"


def write(kind, folder):
    """Returns the oracle."""
    if kind == "sensenova":
        return oracle.sensenova(goldens.write_case("release", folder))
    if kind in published.WRITERS:
        return oracle.sensenova(folder, published.WRITERS[kind](folder))
    twin = oracle.copy_out(families.write_model("qwen3_5", folder), PLAN)
    q.update_config(folder, loop_settings=PLAN)
    return twin


@pytest.fixture(
    scope="module",
    params=[
        "sensenova",
        pytest.param("looped", marks=pytest.mark.full),
        pytest.param("nvfp4_w4a16", marks=[pytest.mark.full, pytest.mark.gpu]),
        pytest.param("awq", marks=[pytest.mark.full, pytest.mark.gpu]),
    ],
)
def served(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    twin = write(request.param, folder)
    with serve(folder, max_num_seqs=32, **PARSERS) as server:
        yield server, folder, twin


def ask(server, content, **options):
    messages = [{"role": "user", "content": content}]
    return server.client.chat.completions.create(model=server.model, messages=messages, **options)


def assert_likeliest(server, folder, twin, content=QUESTION, prompt=None, **options):
    """The first token's log-probabilities are the oracle's. Returns all tokens' entries."""
    options |= {"temperature": 0, "logprobs": True, "top_logprobs": 5, "max_tokens": 12}
    answer = ask(server, content, extra_body={"ignore_eos": True} | NO_THINKING, **options)
    choices = [chunk.choices[0] for chunk in (answer if options.get("stream") else [answer])]
    tokens = [token for choice in choices if choice.logprobs for token in choice.logprobs.content]

    prompt = prompt or AutoTokenizer.from_pretrained(folder, trust_remote_code=False).encode(
        TURN.format(content)
    )
    (expected,) = oracle.answer(twin, [Request(prompt, steps=1)], folder)
    best = expected.decode[0].topk(5).values.tolist()
    assert [entry.logprob for entry in tokens[0].top_logprobs] == pytest.approx(best, abs=0.08)
    return tokens


def in_capitals(server, content, **options):
    """Random weights may like a token best that has no text."""
    letters = {"allowed_token_ids": list(range(32, 58))}
    return ask(server, content, max_tokens=12, extra_body=letters | NO_THINKING, **options)


def test_a_streamed_chat_answer(served):
    assert len(assert_likeliest(*served, stream=True)) == 12
    chunks = in_capitals(served[0], QUESTION, stream=True)
    assert re.fullmatch("[A-Z]{12}", "".join(c.choices[0].delta.content or "" for c in chunks))


def test_an_image_answer_after_a_refused_request(served):
    with pytest.raises(openai.BadRequestError):
        ask(served[0], "long " * 400)
    png = io.BytesIO()
    sample_image().save(png, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
    assert_likeliest(*served, parts, TURN.format(goldens.IMAGE_PROMPT))
    assert re.fullmatch("[A-Z]{12}", in_capitals(served[0], parts).choices[0].message.content)


def test_the_example_that_asks_about_an_image(served, tmp_path):
    server, before = served[0], served[0].metric("generation_tokens_total")
    sample_image().save(tmp_path / "photo.png")
    flags = ("--url", str(server.client.base_url), "--max-tokens", "3")
    example = ROOT / "examples/chat_with_image.py"
    subprocess.run([sys.executable, example, tmp_path / "photo.png", *flags], check=True)
    assert server.metric("generation_tokens_total") > before


def test_structured_output(served):
    properties = {"city": {"enum": ["Paris", "Lima"]}, "is_warm": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    schema["additionalProperties"] = False
    answer = ask(
        served[0],
        QUESTION,
        response_format={"type": "json_schema", "json_schema": {"name": "city", "schema": schema}},
        temperature=0,
        frequency_penalty=2,  # or white space could go on for ever
        extra_body=NO_THINKING,
    )
    found = json.loads(answer.choices[0].message.content)
    assert found["city"] in ("Paris", "Lima")
    assert isinstance(found["is_warm"], bool)


def test_reasoning_and_a_tool_call_come_back_in_their_fields(served):
    server, folder, _ = served
    call = "<function=weather>\n<parameter=city>\nLima\n</parameter>\n</function>"
    text = f"I need the weather</think>\n\n<tool_call>\n{call}\n</tool_call>"
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    tags = tokenizer.encode("</think><tool_call></tool_call>")
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}}
    message = (
        ask(
            server,
            QUESTION,
            tools=[{"type": "function", "function": {"name": "weather", "parameters": parameters}}],
            logit_bias=dict.fromkeys(tags, 100),
            extra_body={"structured_outputs": {"regex": text.replace("\n", r"\n")}},
        )
        .choices[0]
        .message
    )
    (function,) = (call.function for call in message.tool_calls)
    assert message.reasoning == "I need the weather"
    assert (function.name, json.loads(function.arguments)) == ("weather", {"city": "Lima"})
    assert not (message.content or "").strip()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "fields",
    [
        {"loop_settings": PLAN},
        {"eval_count": 3},
        {"loop_passes": 1},
        {"vllm_xargs": {"eval_count": 3}},
    ],
)
def test_loop_settings_in_a_request_are_refused(fields, stream, served):
    client, options = served[0].client, {"stream": stream, "extra_body": fields}
    for send in (
        lambda: ask(served[0], QUESTION, **options),
        lambda: client.completions.create(model=served[0].model, prompt=QUESTION, **options),
        lambda: client.responses.create(model=served[0].model, input=QUESTION, **options),
    ):
        with pytest.raises(openai.BadRequestError, match="the plan is fixed"):
            send()
    body = {"model": served[0].model, "max_tokens": 1, "stream": stream}
    body["messages"] = [{"role": "user", "content": QUESTION}]
    assert httpx.post(f"{client.base_url}messages", json=body, timeout=120).is_success
    refusal = httpx.post(f"{client.base_url}messages", json=body | fields)
    assert (refusal.status_code, "the plan is fixed" in refusal.text) == (400, True)


@pytest.mark.cpu
def test_the_v1_runner_refuses_any_depth(served):
    with pytest.raises(openai.BadRequestError, match="not on vLLM's V2 model runner"):
        ask(served[0], QUESTION, extra_body={"vllm_xargs": {"loop_passes": 2}})


def assert_survives_any_request(server, folder, twin, seed):
    requests = list(fuzzing.draw_requests(seed))
    responses = fuzzing.send(server, requests)
    failed = [
        (body, response.text[:300])
        for (_, body), response in zip(requests, responses, strict=True)
        if response.status_code not in (200, 400) or re.search('"code": ?500', response.text)
        if not fuzzing.may_leave_no_token(body)
    ]
    assert failed == []
    assert sum(response.is_success for response in responses) > len(requests) / 2
    assert_likeliest(server, folder, twin)


def test_no_sampling_field_and_no_length_of_prompt_kills_the_engine(served):
    assert_survives_any_request(*served, seed=0)


@pytest.mark.full
@pytest.mark.parametrize(
    "args",
    [{"enable_lora": True}, {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}],
    ids=["lora", "mtp"],
)
def test_nor_with_lora_or_drafts_in_small_chunks(args, tmp_path):
    twin = write("sensenova", tmp_path)
    with serve(tmp_path, language_model_only=True, max_num_batched_tokens=64, **args) as server:
        for seed in (1, 2):
            assert_survives_any_request(server, tmp_path, twin, seed)


async def _stream(client, model, prompt_tokens, new_tokens, cancels):
    """Returns the number of tokens, or None if the request was cancelled after its first."""
    stream = await client.completions.create(
        model=model,
        prompt=[token % 256 for token in range(new_tokens, new_tokens + prompt_tokens)],
        max_tokens=400 if cancels else new_tokens,
        stream=True,
        stream_options={"include_usage": True, "continuous_usage_stats": True},
        extra_body={"ignore_eos": True},
    )
    async with stream:
        async for chunk in stream:
            if cancels:
                return None
            usage = chunk.usage
    return usage.completion_tokens


@pytest.mark.full
def test_200_requests_at_once_with_some_cancelled(served):
    server, draw = served[0], random.Random(0)
    longest = 600 if HAS_GPU else 60
    jobs = [(draw.randint(1, longest), draw.randint(1, 12), i % 5 == 0) for i in range(200)]

    async def run_all():
        async with openai.AsyncOpenAI(base_url=server.client.base_url, api_key="none") as client:
            return await asyncio.gather(*(_stream(client, server.model, *job) for job in jobs))

    assert asyncio.run(run_all()) == [None if cancels else new for _, new, cancels in jobs]
    gauges = ("kv_cache_usage_perc", "num_requests_running", "num_requests_waiting")
    deadline = time.monotonic() + 120
    while any(map(server.metric, gauges)):
        assert time.monotonic() < deadline, "the cache did not empty"
        time.sleep(0.5)
    assert server.metric("generation_tokens_total") < 40 * 400
    assert_likeliest(*served)
    if HAS_GPU:
        log = server.log()
        assert "JIT monitor activated" in log
        assert not re.findall(f"compilation during inference: ({OUR_KERNELS})", log)
        assert "NVRTC compilation" not in log


@pytest.mark.cpu
@pytest.mark.full
def test_two_data_parallel_ranks(tmp_path):
    twin = write("sensenova", tmp_path)
    with serve(tmp_path, data_parallel_size=2) as server:
        for rank in range(2):
            headers = {"X-data-parallel-rank": str(rank)}
            assert_likeliest(server, tmp_path, twin, extra_headers=headers)
            assert server.metric("generation_tokens_total", engine=rank) == 12
