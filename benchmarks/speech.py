"""Speech through `POST /v1/audio/speech`, beside transformers' Talker and Code2Wav.

    python -m benchmarks.speech

Full size, BF16, random weights. Needs 40 GB of GPU memory and 8 GB of temporary disk.
"""

import argparse
import asyncio
import contextlib
import fcntl
import io
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import torch
import transformers

from benchmarks import speech_check, timing
from benchmarks.omni import full_config
from tests.support import DEVICE, HAS_GPU, omni
from tests.support.server import serve
from tests.support.talker_engine import TALKER_ENGINE, TALKER_ENVIRONMENT
from vllm_loop_plugin.speech.audio.fused_decoder import FusedDecoder

TEXT = "The quick brown fox jumps over the lazy dog, and then it takes a nap."
FRAME_SECONDS = 0.08
ENGINE = TALKER_ENGINE | {
    "worker_cls": "benchmarks.speech_worker.PatientWorker",
    "max_num_batched_tokens": 2048,
    "kv_cache_memory_bytes": 1 << 30,
}
_START = time.monotonic()


class Workload(NamedTuple):
    config: Callable[[], Any] = full_config
    shard_size: str = "2GB"  # with an index: vLLM remembers the folder as it was without weights
    max_num_seqs: int = 128
    streams: tuple[int, ...] = (1, 8, 32)
    frames: int = 250
    baseline_frames: int = 25
    checked_frames: int = 16


SMALL = Workload(omni.small_config, "1MB", 2, (1, 2), 5, 2, 3)


def _report(line: str) -> None:
    print(f"[{time.monotonic() - _START:3.0f} s] {line}", flush=True)


def _cast(model: Any, dtype: torch.dtype) -> Any:
    """The rotary tables stay in FP32, as they do on loading. Redrawn weights lose nothing."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    torch.cuda.empty_cache()
    return model


def _write_weights(folder: Path, work: Workload) -> Any:
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = omni.redraw(transformers.Qwen3OmniMoeForConditionalGeneration(work.config()).eval())
    aside = folder / "aside"  # the server is reading config.json
    _cast(model, torch.bfloat16).cpu().save_pretrained(aside, max_shard_size=work.shard_size)
    for file in list(aside.glob("model*")):
        file.rename(folder / file.name)
    return model


@torch.no_grad()
def _compile_convolutions(code2wav: Any) -> None:
    """Into Triton's cache, since the server would only get to them after its engine has started."""
    signal = code2wav.code_embedding.weight.new_zeros(1, code2wav.config.hidden_size, 4)
    FusedDecoder(code2wav.decoder)(signal)


@torch.no_grad()
def _baseline_speed(model: Any, spoken: omni.Spoken, frames: int) -> float:
    """Audio seconds per second of what `generate` does after the Thinker, with its sampling."""
    arguments = {
        name: value.bfloat16() if torch.is_tensor(value) and value.is_floating_point() else value
        for name, value in spoken.arguments.items()
    }
    arguments |= {"do_sample": True, "max_new_tokens": frames + 1}
    arguments["suppress_tokens"] = [*arguments["suppress_tokens"], arguments["eos_token_id"]]
    start = time.perf_counter()
    steps = model.talker.generate(**arguments).hidden_states
    codes = torch.stack([step[-1] for step in steps[1:]], 2)
    model.code2wav.chunked_decode(codes).cpu()
    assert codes.shape == (1, 16, frames)
    return frames * FRAME_SECONDS / (time.perf_counter() - start)


async def _stream(client: httpx.AsyncClient, fields: dict[str, Any], index: int) -> float:
    """Seconds to the first audio."""
    body = fields | {"input": f"{index}: {TEXT}", "response_format": "pcm", "seed": index}
    start, arrivals, received = time.perf_counter(), [], 0
    async with client.stream("POST", "audio/speech", json=body) as response:
        async for piece in response.raise_for_status().aiter_raw():
            arrivals.append(time.perf_counter() - start)
            received += len(piece)
    assert received == 2 * (1920 * fields["max_frames"] - 555)
    return arrivals[0]


async def _load(url: str, fields: dict[str, Any], streams: int, label: str) -> tuple[float, float]:
    """All streams start at once. Audio seconds per second, and the median first audio in ms."""
    limits = httpx.Limits(max_connections=streams)
    async with httpx.AsyncClient(base_url=url, limits=limits, timeout=600) as client:
        start = time.perf_counter()
        firsts = await asyncio.gather(*(_stream(client, fields, n) for n in range(streams)))
        seconds = time.perf_counter() - start
    speed = streams * fields["max_frames"] * FRAME_SECONDS / seconds
    first = 1000 * statistics.median(firsts)
    _report(f"{label}, {streams} at once: {speed:.1f} audio s/s, first audio in {first:.0f} ms")
    return speed, first


def _measure(url: str, model: Any, spoken: omni.Spoken, work: Workload, rounds: int) -> float:
    """Prints the table, and returns the speed of one stream."""
    fields = {"max_frames": work.frames, "banned_codes": [spoken.arguments["eos_token_id"]]}
    for streams in 2 * work.streams:
        asyncio.run(_load(url, fields, streams, "Warm-up"))
    baselines, runs = [], {streams: [] for streams in work.streams}
    for label in (f"Round {number + 1}" for number in range(rounds)):
        for streams, results in runs.items():
            results.append(asyncio.run(_load(url, fields, streams, label)))
        baselines.append(_baseline_speed(model, spoken, work.baseline_frames))
        _report(f"{label}, transformers: {baselines[-1]:.3f} audio s/s")
    baseline = statistics.median(baselines)
    print("| | Audio seconds per second | Compute over audio time | First audio | Ratio |")
    print(f"|---|---|---|---|---|\n| transformers | {baseline:.2f} | {1 / baseline:.2f} | | 1x |")
    for streams, results in runs.items():
        speed, first = map(statistics.median, zip(*results, strict=True))
        cells = f"{speed:.0f} | {streams / speed:.4f} | {first:.0f} ms | {speed / baseline:.0f}x"
        print(f"| {streams} at once | {cells} |", flush=True)
    return statistics.median(speed for speed, _ in runs[1])


def _bytes_per_frame(talker: Any) -> float:
    """The weights that one stream reads: its chosen experts, and the predictor for each pass."""
    config, predictor = talker.config.text_config, talker.code_predictor
    chosen = config.num_experts_per_tok / config.num_experts
    layers = talker.model.layers.named_parameters()
    backbone = sum(p.nbytes * (chosen if ".experts." in name else 1) for name, p in layers)
    passes = len(predictor.lm_head) * sum(p.nbytes for p in predictor.model.layers.parameters())
    heads = sum(head.weight.nbytes for head in (talker.codec_head, *predictor.lm_head))
    return backbone + passes + heads


def _run(folder: Path, work: Workload, rounds: int) -> bool:
    """Whether the check passed. The figures are measured either way."""
    work.config().save_pretrained(folder)
    omni.tokenizer().save_pretrained(folder)
    with contextlib.ExitStack() as running, ThreadPoolExecutor() as pool:
        with open(folder / "config.json") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            args = ENGINE | {"max_num_seqs": work.max_num_seqs}
            server = pool.submit(
                running.enter_context, serve(str(folder), TALKER_ENVIRONMENT, **args)
            )
            model = _write_weights(folder, work)
            fcntl.flock(file, fcntl.LOCK_UN)
        _report("The weights are written")

        turn, exact = omni.turn(omni.USER, "Read this aloud."), _cast(model.to(DEVICE), torch.float)
        spoken = omni.say(TEXT, turn, work.checked_frames, model=exact)
        check = pool.submit(speech_check.our_distances, str(folder), TEXT, spoken)
        theirs = speech_check.their_distances(_cast(model, torch.bfloat16), TEXT, spoken)
        _report(f"Distances from transformers in FP32, of itself in BF16: {theirs}")
        if HAS_GPU:
            _compile_convolutions(model.code2wav)
        _report(f"Warm-up, transformers: {_baseline_speed(model, spoken, 2):.3f} audio s/s")
        _report(
            f"Distances from transformers in FP32, of ours: {check.exception() or check.result()}"
        )
        url = str(server.result().client.base_url)
        _report("The server is up")

        frame_microseconds = 1e6 * FRAME_SECONDS / _measure(url, model, spoken, work, rounds)
        weight_bytes = _bytes_per_frame(model.talker)
        print(f"One stream: {frame_microseconds:.0f} us and {weight_bytes / 1e9:.2f} GB a frame")
        if HAS_GPU:
            floor = weight_bytes / timing.copy_bytes_per_microsecond()
            print(f"That is {frame_microseconds / floor:.2f}x the time to read the weights")
            _report(f"{timing.describe_machine()}, transformers {transformers.__version__}")
        with contextlib.redirect_stdout(io.StringIO()):  # the server's log
            running.close()
    return not check.exception() and speech_check.matches(check.result(), theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--small", action="store_true", help="only tries the script, on any machine"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if not _run(Path(folder), SMALL if args.small else Workload(), args.rounds):
            sys.exit("The output does not match transformers', so these figures do not count.")


if __name__ == "__main__":
    main()
