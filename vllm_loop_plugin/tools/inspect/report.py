"""Everything that `inspect` says of a checkpoint. The fields of `Report` are its JSON."""

import json
import math
import os
import shlex
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from vllm_loop_plugin.checkpoint.ledger import Shape
from vllm_loop_plugin.checkpoint.tokenizer_files import NO_VOCABULARY, has_vocabulary
from vllm_loop_plugin.loop import LOOPED
from vllm_loop_plugin.speech import TALKER_CONFIG_FORMAT
from vllm_loop_plugin.speech.weights import talker_name
from vllm_loop_plugin.tools.inspect import layers
from vllm_loop_plugin.tools.inspect.caches import Cache, cache_of
from vllm_loop_plugin.tools.inspect.expected import dense_shapes, speech_shapes
from vllm_loop_plugin.tools.inspect.model import Model, read_model
from vllm_loop_plugin.tools.inspect.source import Headers, Source
from vllm_loop_plugin.tools.inspect.tensors import check_tensors

GIB = 1 << 30
# vLLM takes this share of a card, and of that keeps about this much for activations and graphs.
USED_SHARE, WORKING_BYTES = 0.92, 3 * GIB
_LARGE_CARD = 70 * GIB  # from here vLLM runs 1024 sequences by default, and below 256
_MOST_PROBLEMS = 10
_SPEECH = ("VLLM_PLUGINS=vllm_loop_plugin", "--config-format", TALKER_CONFIG_FORMAT)


@dataclass
class Report:
    """A figure is None where a problem kept it from being found."""

    model: str
    kind: str | None = None
    stored_layers: int | None = None
    visits: int | None = None
    slices: list[tuple[int, int]] = field(default_factory=list)
    routed_layers: list[int] = field(default_factory=list)
    caches: list[str] = field(default_factory=list)  # the kind of each stored layer's
    formats: dict[str, int] = field(default_factory=dict)  # bytes on disk
    draft_heads: dict[str, int] = field(default_factory=dict)  # likewise
    weight_bytes: int | None = None
    cache_bytes_per_token: int | None = None
    state_bytes_per_sequence: int | None = None
    max_model_len: int | None = None
    bytes_per_request: int | None = None
    gpu_memory_bytes: int | None = None
    requests_that_fit: int | None = None
    command: str | None = None
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # faults that stop only a draft, or text


def _has_fp8_cache(quantization: dict[str, Any]) -> bool:
    return any(quantization.get(key) for key in ("kv_cache_scheme", "kv_cache_quant_algo"))


def _describe_plan(report: Report, model: Model) -> list[Cache]:
    """Returns the cache of each visit."""
    cached_bytes, plan = 1 if _has_fp8_cache(model.quantization) else 2, model.plan
    stored = [cache_of(model.text, layer, 2, cached_bytes) for layer in range(plan.num_stored)]
    visits = [stored[layer] for layer in plan.visits]
    report.kind, report.stored_layers, report.visits = model.kind, plan.num_stored, len(visits)
    report.slices = [(layers.start, layers.stop) for layers in plan.slices]
    report.routed_layers = list(model.routers.layers) if model.routers else []
    report.caches = [cache.kind for cache in stored]
    report.cache_bytes_per_token = sum(cache.bytes_per_token for cache in visits)
    report.state_bytes_per_sequence = sum(cache.bytes_per_sequence for cache in visits)
    return visits


def _draft_heads(source: Source, headers: Headers) -> dict[str, int]:
    head = source.typed_headers(sorted(set(source.mtp_head().values())))
    size = sum(t.nbytes for name, t in head.items() if name.startswith("mtp."))
    return {"mtp": size} if size else {}


def _expected_shapes(model: Model) -> dict[str, Shape] | None:
    try:
        if model.is_talker:
            return speech_shapes(model.config)
        if model.architecture:
            return dense_shapes(model.config, model.architecture, model.routers)
    except Exception as error:  # whatever a wrong size makes transformers raise
        raise ValueError(f"The config describes no model that can be built: {error!r}") from None
    return None


def _describe_weights(report: Report, source: Source, model: Model) -> None:
    files = source.shards(model.is_unused if model.is_talker else None)
    shapes = _expected_shapes(model)
    if not files:
        source.require_pickles()
        if model.is_talker:
            raise ValueError(f"{source.model} has no safetensors files, which the Talker needs.")
        if shapes and not model.quantization:  # a pickle has no header, so the config must do
            used = (shape for name, shape in shapes.items() if not model.is_unused(name))
            report.weight_bytes = 2 * sum(map(math.prod, used))
        return
    headers, method = (
        source.typed_headers(files),
        str(model.quantization.get("quant_method")).lower(),
    )
    if model.is_talker:
        headers = {talker_name(name) or name: header for name, header in headers.items()}
    report.formats = layers.bytes_by_format(layers.by_layer(headers), method)
    used_layers = layers.by_layer({n: t for n, t in headers.items() if not model.is_unused(n)})
    report.weight_bytes = sum(layers.loaded_bytes(*layer, 2) for layer in used_layers.items())
    if shapes:
        report.problems += check_tensors(headers, shapes, model)
    try:
        report.draft_heads = _draft_heads(source, headers)
    except ValueError as error:
        report.warnings.append(f"An MTP draft would not load: {error}")


def _allowed_length(report: Report, model: Model, length: int) -> int:
    is_forced = os.environ.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "").strip().lower() in ("1", "true")
    longest = model.longest_request
    if is_forced or length <= longest:
        return length
    report.problems.append(
        f"--max-model-len is {length}, but the model's limit is {longest}. Lower it to that."
    )
    return longest


def _room_for_caches(report: Report) -> int | None:
    if report.gpu_memory_bytes is None or report.weight_bytes is None:
        return None
    return max(int(USED_SHARE * report.gpu_memory_bytes) - WORKING_BYTES - report.weight_bytes, 0)


def _describe_fit(report: Report, visits: list[Cache], is_length_given: bool) -> int | None:
    """Returns a shorter length for the command, where the model's own does not fit."""
    assert report.max_model_len is not None

    def bytes_for(tokens: int) -> int:
        return sum(cache.bytes_for(tokens) for cache in visits)

    report.bytes_per_request = bytes_for(report.max_model_len)
    if (room := _room_for_caches(report)) is None:
        return None
    assert report.weight_bytes is not None
    report.requests_that_fit = room // report.bytes_per_request
    if report.requests_that_fit:
        return None
    powers = (1 << bits for bits in range(report.max_model_len.bit_length(), 9, -1))
    shorter = next((tokens for tokens in powers if bytes_for(tokens) <= room), None)
    report.problems.append(
        f"A request of {report.max_model_len:,} tokens needs {report.bytes_per_request / GIB:.1f} "
        f"GiB of cache, and {report.weight_bytes / GIB:.1f} GiB of weights leave {room / GIB:.1f}. "
        + (
            f"{'Lower it to' if is_length_given else 'Add'} --max-model-len {shorter}."
            if shorter
            else "Use a 4-bit checkpoint, a larger GPU or --tensor-parallel-size."
        )
    )
    return shorter


def _fewer_sequences(report: Report, visits: list[Cache]) -> int | None:
    """vLLM does not start unless each of --max-num-seqs has a block for its recurrent state."""
    room, state = _room_for_caches(report), max(cache.bytes_per_sequence for cache in visits)
    if not (room and state and report.gpu_memory_bytes):
        return None
    # A block has a state's size for each visit of one kind, at most.
    fitting = room // (state * max(Counter(cache.kind for cache in visits).values()))
    default = 1024 if report.gpu_memory_bytes >= _LARGE_CARD else 256
    return 1 << (fitting.bit_length() - 1) if 0 < fitting < default else None


def _command(
    name: str, model: Model, overrides: dict[str, Any], length: int | None, sequences: int | None
) -> str:
    words = ["vllm", "serve", name]
    if model.is_talker:
        words = [_SPEECH[0], *words, *_SPEECH[1:]]
    if model.fp4 and not model.is_sensenova:
        words += ["--quantization", "loop_fp4"]
    if model.is_looped and not model.is_sensenova:
        # Without these, a vLLM that has not loaded the plugin would run the model unlooped.
        words += ["--model-impl", "vllm"]
        overrides = overrides | {"architectures": [LOOPED]}
    if overrides:
        words += ["--hf-overrides", json.dumps(overrides)]
    if model.config.model_type == "minicpm3":
        words += ["--enable-auto-tool-choice", "--tool-call-parser", "minicpm3"]
    if length:
        words += ["--max-model-len", str(length)]
    if sequences:
        words += ["--max-num-seqs", str(sequences)]
    return shlex.join(words)


def _fill(report: Report, overrides: dict[str, Any], length: int | None) -> None:
    source = Source(report.model)
    model = read_model(source, overrides)
    visits = _describe_plan(report, model)
    length = length and _allowed_length(report, model, length)
    report.max_model_len = length or model.longest_request
    try:
        _describe_weights(report, source, model)
        source.check_files_without_headers()
    except ValueError as error:
        report.problems.append(str(error))
    if not has_vocabulary(source.model, source.files):
        notes = report.problems if model.needs_the_plugin else report.warnings
        notes.append(NO_VOCABULARY.format(source.model))
    length = _describe_fit(report, visits, length is not None) or length
    sequences = _fewer_sequences(report, visits)
    report.command = _command(report.model, model, overrides, length, sequences)


def inspect_model(
    name: str, overrides: dict[str, Any], gpu_memory_gib: float | None, max_model_len: int | None
) -> Report:
    report = Report(name, gpu_memory_bytes=int(gpu_memory_gib * GIB) if gpu_memory_gib else None)
    try:
        _fill(report, overrides, max_model_len)
    except (OSError, ValueError) as error:
        report.problems.append(str(error))
    except (ArithmeticError, AttributeError, LookupError, TypeError) as error:
        report.problems.append(f"A field of the config is missing or senseless ({error!r}).")
    problems = report.problems = list(dict.fromkeys(report.problems))
    if len(problems) > _MOST_PROBLEMS:
        problems[_MOST_PROBLEMS:] = [f"And {len(problems) - _MOST_PROBLEMS} more."]
    return report
