"""`vllm-loop speak`: one text to an audio file."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vllm_loop_plugin.cli.errors import fail
from vllm_loop_plugin.speech import TALKER_CONFIG_FORMAT

if TYPE_CHECKING:
    from vllm import LLM


def speak(
    model: Annotated[str, typer.Argument(help="A folder or Hub name of Qwen3-Omni.")],
    text: Annotated[str, typer.Argument(help="What to say.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="A .wav, .flac, .mp3, .opus, .aac or .pcm file.")
    ],
    voice: Annotated[
        str | None, typer.Option(help="ethan (the default), chelsie or aiden.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Makes the speech repeatable.")] = None,
    speed: Annotated[float, typer.Option(help="From 0.25 to 4, at the same pitch.")] = 1.0,
) -> None:
    """Speak a text with Qwen3-Omni's Talker. Needs an NVIDIA GPU."""
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    from vllm_loop_plugin.speech.audio.formats import Encoder

    try:
        encoder = Encoder(_format_of(output))
        fields = {"input": text, "voice": voice, "seed": seed, "speed": speed}
        _validate_before_startup(model, fields)
        typer.echo(f"Starting vLLM on {model} (about a minute)...", err=True)
        from vllm_loop_plugin.speech.api import offline

        (speech,) = offline.speak(_start_engine(model), [fields])
        encoder.write(speech.audio)
        encoder.close()
        output.write_bytes(encoder.take())
    except (OSError, ValueError) as error:
        fail(error)
    typer.echo(f"Wrote {len(speech.audio) / speech.sample_rate:.1f} s of speech to {output}.")


def _format_of(output: Path) -> str:
    from vllm_loop_plugin.speech.audio.formats import MEDIA_TYPES

    name = output.suffix[1:].lower()
    if name not in MEDIA_TYPES:
        raise ValueError(f"{output} must end in one of: .{', .'.join(MEDIA_TYPES)}.")
    if output.is_dir() or not os.access(output.parent, os.W_OK):
        raise ValueError(f"{output} cannot be written. Name a file in a folder that you can write.")
    return name


def _validate_before_startup(model: str, fields: dict[str, Any]) -> None:
    from vllm import EngineArgs
    from vllm.tokenizers import cached_tokenizer_from_config

    from vllm_loop_plugin.speech.api.prompts import Prompter
    from vllm_loop_plugin.speech.api.request import SpeechRequest
    from vllm_loop_plugin.speech.audio.tempo import Tempo

    request = SpeechRequest.parse(fields)
    Tempo(request.speed)  # raises if this speed needs PyAV and it is missing
    config = EngineArgs(model, config_format=TALKER_CONFIG_FORMAT).create_model_config()
    Prompter(config, cached_tokenizer_from_config(config)).script(request)


def _start_engine(model: str) -> "LLM":
    from vllm import LLM

    from vllm_loop_plugin.speech.config import MAX_FRAMES

    return LLM(
        model,
        config_format=TALKER_CONFIG_FORMAT,
        max_model_len=MAX_FRAMES + 128,
        max_num_seqs=1,
        max_num_batched_tokens=128,
        kv_cache_memory_bytes=1 << 28,
        gpu_memory_utilization=0.05,
        use_tqdm_on_load=False,
    )
