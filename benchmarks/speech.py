"""Speech through `POST /v1/audio/speech`, beside transformers' Talker and Code2Wav.

    python -m benchmarks.speech

Full size, BF16, random weights. Needs 22 GB of GPU memory and 8 GB of temporary disk.
"""

import argparse
import asyncio
import functools
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx
import torch
from transformers import Qwen3OmniMoeForConditionalGeneration

from benchmarks import timing
from benchmarks.omni import END_CODE, full_config, logits_given, logits_in_transformers
from tests.support import omni
from tests.support.requests import BF16_LIMIT, distance
from tests.support.server import serve
from tests.support.talker_engine import TALKER_ENGINE, TALKER_ENVIRONMENT, on_talker

TEXT = "The quick brown fox jumps over the lazy dog, and then it takes a nap."
FRAMES, BASELINE_FRAMES, CHECKED_FRAMES = 250, 25, 16
FRAME_SECONDS = 0.08
STREAMS = (1, 8, 32)
ENGINE = TALKER_ENGINE | {
    "max_num_seqs": 128,
    "max_num_batched_tokens": 2048,
    "kv_cache_memory_bytes": 1 << 30,
}


def _write_checkpoint(folder: str) -> tuple[Any, omni.Spoken, dict[str, float]]:
    """Returns transformers' model in BF16, what it spoke in FP32, and how far BF16 is from that."""
    with torch.device("cuda"):
        model = omni.redraw(Qwen3OmniMoeForConditionalGeneration(full_config()).eval())
    turn = omni.turn(omni.USER, "Read this aloud.")
    spoken = omni.say(TEXT, turn, CHECKED_FRAMES, model=model)
    for parameter in model.parameters():  # the rotary tables stay in FP32, as they do on loading
        parameter.data = parameter.data.bfloat16()
    noise = _distances(logits_in_transformers(model, TEXT, spoken), spoken)
    model.cpu().save_pretrained(folder)
    omni.tokenizer().save_pretrained(folder)
    torch.cuda.empty_cache()
    return model, spoken, noise


def _distances(tensors: dict[str, torch.Tensor], spoken: omni.Spoken) -> dict[str, float]:
    return {name: distance(t.cpu(), getattr(spoken, name).cpu()) for name, t in tensors.items()}


def _check(folder: str, spoken: omni.Spoken, noise: dict[str, float]) -> None:
    """Asks a second engine with the same kernels, since the route returns no logits.

    Rounding changes which of 128 random experts are chosen, in transformers too.
    """
    work = functools.partial(logits_given, TEXT, spoken.codes.tolist())
    speech = on_talker(folder, work, enforce_eager=True)
    errors = _distances(speech.trace | {"audio": torch.tensor(speech.audio)}, spoken)
    print(f"Distances from transformers in FP32: ours {errors}, its own in BF16 {noise}")
    for name, error in errors.items():
        assert error <= max(BF16_LIMIT, 1.5 * noise.get(name, 0)) < 3 * BF16_LIMIT, name


@torch.no_grad()
def _baseline_seconds(model: Any, spoken: omni.Spoken, frames: int) -> float:
    """What `generate` does after the Thinker, with its default sampling."""
    arguments = {
        name: value.bfloat16() if torch.is_tensor(value) and value.is_floating_point() else value
        for name, value in spoken.arguments.items()
    }
    arguments |= {"do_sample": True, "max_new_tokens": frames + 1}
    arguments["suppress_tokens"] = [*arguments["suppress_tokens"], END_CODE]
    start = time.perf_counter()
    steps = model.talker.generate(**arguments).hidden_states
    codes = torch.stack([step[-1] for step in steps[1:]], 2)
    model.code2wav.chunked_decode(codes).cpu()
    assert codes.shape == (1, 16, frames)
    return time.perf_counter() - start


async def _stream(client: httpx.AsyncClient, index: int) -> float:
    """Seconds to the first audio."""
    body = {"input": f"{index}: {TEXT}", "response_format": "pcm", "seed": index}
    body |= {"max_frames": FRAMES, "banned_codes": [END_CODE]}
    start, arrivals, received = time.perf_counter(), [], 0
    async with client.stream("POST", "audio/speech", json=body) as response:
        async for piece in response.raise_for_status().aiter_raw():
            arrivals.append(time.perf_counter() - start)
            received += len(piece)
    assert received == 2 * (1920 * FRAMES - 555)
    return arrivals[0]


async def _load(url: str, streams: int) -> tuple[float, float]:
    """All streams start at once. Seconds to the last one's end, and to the median first audio."""
    limits = httpx.Limits(max_connections=streams)
    async with httpx.AsyncClient(base_url=url, limits=limits, timeout=600) as client:
        start = time.perf_counter()
        firsts = await asyncio.gather(*(_stream(client, index) for index in range(streams)))
        return time.perf_counter() - start, statistics.median(firsts)


def _measure(url: str, model: Any, spoken: omni.Spoken, rounds: int) -> None:
    _baseline_seconds(model, spoken, 2)
    for streams in 2 * STREAMS:  # vLLM compiles its experts' kernel for each new kind of batch
        asyncio.run(_load(url, streams))
    print(timing.describe_machine())
    baselines, runs = [], {streams: [] for streams in STREAMS}
    for _ in range(rounds):
        for streams, results in runs.items():
            results.append(asyncio.run(_load(url, streams)))
        baselines.append(_baseline_seconds(model, spoken, BASELINE_FRAMES))
        print(f"Round: transformers {baselines[-1]:.2f} s,", {n: r[-1] for n, r in runs.items()})
    baseline = BASELINE_FRAMES * FRAME_SECONDS / statistics.median(baselines)
    print("| | Audio seconds per second | Compute over audio time | First audio | Ratio |")
    print(f"|---|---|---|---|---|\n| transformers | {baseline:.2f} | {1 / baseline:.2f} | | 1x |")
    for streams, results in runs.items():
        seconds, first = map(statistics.median, zip(*results, strict=True))
        speed = streams * FRAMES * FRAME_SECONDS / seconds
        print(
            f"| {streams} at once | {speed:.0f} | {streams / speed:.4f} | {1000 * first:.0f} ms "
            f"| {speed / baseline:.0f}x |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        model, spoken, noise = _write_checkpoint(folder)
        check = pool.submit(_check, folder, spoken, noise)
        with serve(folder, TALKER_ENVIRONMENT, **ENGINE) as server:
            check.result()
            _measure(str(server.client.base_url), model.cuda(), spoken, rounds)


if __name__ == "__main__":
    main()
