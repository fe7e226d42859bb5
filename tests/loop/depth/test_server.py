"""Depth per request on the OpenAI routes, and in `/metrics`."""

import openai
import pytest

from tests.support import depths
from tests.support.requests import Request
from tests.support.server import serve
from tests.support.v2_runner import V2_ENVIRONMENT

pytestmark = [pytest.mark.engine, pytest.mark.smoke, pytest.mark.xdist_group("depth-server")]
TEXT, FORCED = "What is this?", 40


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ouro")
    model = depths.write_model("ouro", folder)
    (template := folder / "bare.jinja").write_text("{{ messages[-1].content }}")
    with serve(folder, V2_ENVIRONMENT, max_model_len=256, chat_template=str(template)) as server:
        yield server, model


def chat(server, **options):
    messages = [{"role": "user", "content": TEXT}]
    options |= {"max_tokens": 1, "logprobs": True}
    answer = server.client.chat.completions.create(model=server.model, messages=messages, **options)
    return answer.choices[0].logprobs.content[0].logprob


def complete(server, **options):
    options |= {"max_tokens": 1, "logprobs": 0}
    answer = server.client.completions.create(model=server.model, prompt=TEXT, **options)
    return answer.choices[0].logprobs.token_logprobs[0]


def respond(server, **options):
    options |= {"max_output_tokens": 1, "include": ["message.output_text.logprobs"]}
    answer = server.client.responses.create(model=server.model, input=TEXT, **options)
    return answer.output[0].content[0].logprobs[0].logprob


def at(passes, **more):
    depth = {} if passes is None else {"vllm_xargs": {"loop_passes": passes}}
    return {"extra_body": {"logit_bias": {FORCED: 100}} | depth | more}


def requests_by_depth(server):
    samples = server.samples("loop_requests_total")
    return {int(each.labels["loop_passes"]): each.value for each in samples}


@pytest.mark.parametrize("route", [chat, complete, respond])
def test_each_route_takes_a_depth_and_counts_it(route, served):
    server, model = served
    tokenized = server.client.post(
        str(server.client.base_url.join("/tokenize")), body={"prompt": TEXT}, cast_to=object
    )
    request, before = Request(tokenized["tokens"], steps=1), requests_by_depth(server)
    right = [float(model.at_depth(n, [request], [[0]])[0].decode[0, FORCED]) for n in range(1, 5)]
    got = [route(server, **at(passes)) for passes in (1, 2, 3, 4, None)]
    assert got == pytest.approx([*right, right[-1]], abs=0.1)
    assert max(right) - min(right) > 0.3
    after = requests_by_depth(server)
    assert {n: after[n] - before[n] for n in after} == {1: 1, 2: 1, 3: 1, 4: 2}


@pytest.mark.parametrize("route", [chat, complete, respond])
def test_a_bad_depth_names_the_range_and_the_engine_lives(route, served):
    for passes in (0, 5, -1, 10**40, 2.5, True, "2", "many"):
        for stream in (False, True):
            with pytest.raises(openai.BadRequestError, match="an integer from 1 to 4"):
                route(served[0], stream=stream, **at(passes))
    assert route(served[0], **at(1))


def test_a_route_without_vllm_xargs_does_not_drop_a_depth(served):
    client, body = served[0].client, {"query": TEXT, "items": [TEXT], "label_token_ids": [FORCED]}
    url = str(client.base_url.join("/generative_scoring"))
    with pytest.raises(openai.BadRequestError, match="this route has no vllm_xargs"):
        client.post(url, body=body | {"vllm_xargs": {"loop_passes": 1}}, cast_to=object)


def test_beam_search_does_not_drop_a_depth(served):
    with pytest.raises(openai.BadRequestError, match="beam search"):
        complete(served[0], **at(2, use_beam_search=True))


def test_the_plan_is_in_the_metrics(served):
    (info,) = served[0].samples("loop_plan_info")
    plan = {"plan": "(0-1) x4", "stored_layers": "2", "visits": "8", "passes": "4"}
    assert (info.labels, info.value) == (plan | {"model_name": served[0].model}, 1)
