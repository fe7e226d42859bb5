"""`vllm serve` with no special flag, asked by the official client."""

import base64
import io

import openai
import pytest
from transformers import AutoTokenizer

from tests.support import goldens, oracle
from tests.support.requests import Request, sample_image
from tests.support.server import serve

pytestmark = pytest.mark.engine

QUESTION = "What is this?"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return goldens.write_case("release", tmp_path_factory.mktemp("sensenova"))


def assert_likeliest(logprobs, folder, prompt):
    """The first token's log-probability is that of the oracle's best."""
    (expected,) = oracle.answer(oracle.sensenova(folder), [Request(prompt, steps=1)], folder)
    best = expected.decode[0].topk(5).values.tolist()
    assert [entry.logprob for entry in logprobs.top_logprobs] == pytest.approx(best, abs=0.08)


def test_streamed_chat_and_image_answers(folder):
    png = io.BytesIO()
    sample_image().save(png, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
    options = {"model": str(folder), "temperature": 0, "logprobs": True, "top_logprobs": 5}
    options |= {"max_tokens": 12, "extra_body": {"ignore_eos": True}}
    turn = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"

    with serve(folder) as client:
        chat = client.chat.completions.create
        chunks = list(
            chat(messages=[{"role": "user", "content": QUESTION}], stream=True, **options)
        )
        with pytest.raises(openai.BadRequestError):
            chat(messages=[{"role": "user", "content": "long " * 400}], **options)
        image = chat(messages=[{"role": "user", "content": parts}], **options).choices[0]

    choices = [chunk.choices[0] for chunk in chunks]
    tokens = [token for choice in choices if choice.logprobs for token in choice.logprobs.content]
    assert len(tokens) == 12
    assert any(choice.delta.content for choice in choices)
    prompt = AutoTokenizer.from_pretrained(folder, trust_remote_code=False).encode(
        turn.format(QUESTION)
    )
    assert_likeliest(tokens[0], folder, prompt)
    assert image.message.content
    assert_likeliest(image.logprobs.content[0], folder, turn.format(goldens.IMAGE_PROMPT))
