"""`vllm serve` on a full-size model, with no flag about memory or batch size.

    python -m benchmarks.default_start sensenova|ouro-draft|talker

Weights are random. The server takes the whole GPU, and must answer one request.
"""

import argparse
import importlib.util
import json
import math
import re
import tempfile
import time
from pathlib import Path

from benchmarks.configs import OURO, SENSENOVA
from benchmarks.omni import full_config
from benchmarks.timing import describe_machine
from tests.support import omni
from tests.support.engine import SMALL_ENGINE
from tests.support.sensenova_checkpoint import write_processor
from tests.support.server import Server, serve

FLAGS = dict.fromkeys(SMALL_ENGINE) | {"load_format": "dummy"}  # None leaves a flag out
REPORTED = "Tuned path|KV cache size|Maximum concurrency|Model loading took|Using max model len"


def sensenova(folder: Path) -> dict[str, str]:
    (folder / "config.json").write_text(json.dumps(SENSENOVA))
    write_processor(SENSENOVA["vision_config"], folder)
    return {} if importlib.util.find_spec("flashinfer") else {"gdn_prefill_backend": "triton"}


def ouro_with_its_draft(folder: Path) -> dict[str, str]:
    (folder / "config.json").write_text(json.dumps(OURO))
    write_processor(SENSENOVA["vision_config"], folder)  # for its tokenizer
    return {"speculative_config": '{"method": "loop"}'}


def talker(folder: Path) -> dict[str, str]:
    full_config().save_pretrained(folder)
    omni.tokenizer().save_pretrained(folder)
    return {"config_format": "qwen3_omni_talker"}


def ask_for_text(server: Server) -> str:
    options = {"max_tokens": 32, "logprobs": 0, "extra_body": {"ignore_eos": True}}
    answer = server.client.completions.create(model=server.model, prompt="Hi. " * 1000, **options)
    logprobs = answer.choices[0].logprobs.token_logprobs
    assert len(logprobs) == 32
    assert all(map(math.isfinite, logprobs))
    return f"32 tokens after a prompt of {answer.usage.prompt_tokens}"


def ask_for_speech(server: Server) -> str:
    end = full_config().talker_config.codec_eos_token_id
    audio = server.client.audio.speech.create(
        model=server.model,
        input="Hello there.",
        voice="alloy",
        response_format="pcm",
        extra_body={"max_frames": 100, "banned_codes": [end]},
    ).read()
    assert len(audio) == 2 * (1920 * 100 - 555)
    return "100 frames of speech"


MODELS = {
    "sensenova": (sensenova, ask_for_text),
    "ouro-draft": (ouro_with_its_draft, ask_for_text),
    "talker": (talker, ask_for_speech),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    write, ask = MODELS[parser.parse_args().model]
    with tempfile.TemporaryDirectory() as folder:
        flags, start = FLAGS | write(Path(folder)), time.monotonic()
        with serve(folder, {"VLLM_PLUGINS": "vllm_loop_plugin"}, **flags) as server:
            seconds, answer, log = time.monotonic() - start, ask(server), server.log()
    print(*re.findall(f"(?:{REPORTED}).*", log), sep="\n")
    print(f"{describe_machine()}: started in {seconds:.0f} s, and answered with {answer}")


if __name__ == "__main__":
    main()
