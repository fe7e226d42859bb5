"""Everything that `inspect` says of a checkpoint. The fields of `Report` are its JSON."""

import contextlib
import copy
import json
import re
import shlex
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.transformers_utils.config import get_config

from vllm_loop_plugin import register
from vllm_loop_plugin.base import registry, settings
from vllm_loop_plugin.base.validation import one_line
from vllm_loop_plugin.checkpoint.headers import Headers
from vllm_loop_plugin.checkpoint.reader import Checkpoint
from vllm_loop_plugin.families.ordinary import OrdinaryDecoders
from vllm_loop_plugin.features import family_of
from vllm_loop_plugin.loop import LOOPED
from vllm_loop_plugin.loop.export_format import is_export
from vllm_loop_plugin.loop.plan import MAX_VISITS, Plan
from vllm_loop_plugin.quantization import LOOP_FP4
from vllm_loop_plugin.quantization.exclusions import quant_method
from vllm_loop_plugin.quantization.fp4.detection import fp4_dialect, stored_quantization
from vllm_loop_plugin.speech import TALKER_CONFIG_FORMAT
from vllm_loop_plugin.speech.config import OMNI, is_talker
from vllm_loop_plugin.speech.engine.engine_config import WORKER
from vllm_loop_plugin.speech.weights import code2wav_name, shards_of_part, talker_name
from vllm_loop_plugin.tools.inspect import files, memory, meta_engine
from vllm_loop_plugin.tools.inspect.formats import bytes_by_format
from vllm_loop_plugin.tools.inspect.memory import GIB, Cache

# An error with one of these words comes from the lack of a device or of values.
_NEEDS_HARDWARE = re.compile(r"\b(CPU|CUDA|[Mm]eta tensors?|(Magic)?Mock)\b")


@dataclass
class Report:
    """A figure is None if it could not be found. `problems` or `warnings` then says why."""

    model: str
    kind: str | None = None
    stored_layers: int | None = None
    visits: int | None = None
    slices: list[tuple[int, int]] = field(default_factory=list)
    scales: list[float] = field(default_factory=list)  # one for each slice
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
    warnings: list[str] = field(default_factory=list)  # what was not checked, and lesser faults


@contextlib.contextmanager
def _noting(notes: list[str], prefix: str = "", limits: list[str] | None = None) -> Iterator[None]:
    """Turns an error into a note. It goes to `limits` if it may not happen in a real start."""
    try:
        yield
    except Exception as error:  # A wrong config makes vLLM raise any type.
        cause = one_line(error, 1000)
        if isinstance(error, ValidationError):
            cause = error.errors()[0]["msg"].removeprefix("Value error, ")
        elif not isinstance(error, OSError | ValueError):
            file = Path(traceback.extract_tb(error.__traceback__)[-1].filename).name
            cause = f"The start fails in {file} with {type(error).__name__}: {cause}"
        cause = cause.replace("`trust_remote_code=True`", "--trust-remote-code")
        if limits is not None and (isinstance(error, ImportError) or _NEEDS_HARDWARE.search(cause)):
            limits.append(f"Only a real start can check this model. On the meta device: {cause}")
        else:
            notes.append(prefix + cause)


def _configure(stored: Checkpoint, flags: dict[str, Any]) -> VllmConfig:
    """Resolves vLLM's config, and adds to `flags` those that the checkpoint needs."""
    options = {"additional_config": {settings.KEY: {"kernels": "reference"}}, "enforce_eager": True}
    if files.read_config(stored).get("model_type") == OMNI:
        flags["config_format"], options["worker_cls"] = TALKER_CONFIG_FORMAT, WORKER
    else:
        config = get_config(stored.name, flags["trust_remote_code"], stored.revision)
        config.update({k: v for k, v in flags["hf_overrides"].items() if "quantization" in k})
        is_fp4 = fp4_dialect(stored_quantization(config, stored.json), config.model_type)
        if is_fp4 and not registry.names_our_class(config):
            flags["quantization"] = LOOP_FP4
    options |= copy.deepcopy(flags) | {"revision": stored.revision, "skip_tokenizer_init": True}
    vllm_config = EngineArgs(stored.name, **options).create_engine_config()
    config = vllm_config.model_config.hf_config
    if isinstance(family_of(config), OrdinaryDecoders) and not is_export(config):
        # Without these, a vLLM that has not loaded the plugin would run the model unlooped.
        # A model that vLLM does not list needs the fallback that `--model-impl vllm` forbids.
        is_listed = vllm_config.model_config.architecture in config.architectures
        named = [name for name in flags["hf_overrides"].get("architectures", ()) if name != LOOPED]
        flags["model_impl"] = "vllm" if is_listed else None
        flags["hf_overrides"]["architectures"] = [LOOPED, *named]
    if config.model_type == "minicpm3":
        flags |= {"enable_auto_tool_choice": True, "tool_call_parser": "minicpm3"}
    return vllm_config


def _describe_plan(report: Report, model_config: Any) -> Plan:
    config, layers = model_config.hf_config, model_config.get_total_num_hidden_layers()
    if layers > MAX_VISITS:
        raise ValueError(f"The config has {layers:,} layers. Check num_hidden_layers.")
    report.kind = f"{config.model_type}, not looped"
    plan = Plan(layers, (range(layers),) if layers else ())
    if family := family_of(config):
        is_ordinary = isinstance(family, OrdinaryDecoders)
        report.kind = f"{config.model_type}, looped" if is_ordinary else family.title
        plan = family.plan(config)
        vars(report).update(family.details(config))
    elif is_talker(model_config):
        report.kind = "Qwen3-Omni's Talker"
    report.stored_layers, report.visits = plan.num_stored, len(plan.visits)
    report.slices = [(layers.start, layers.stop) for layers in plan.slices]
    report.scales = [scale for _, scale in plan.scaled_slices]
    return plan


def _read_headers(report: Report, stored: Checkpoint, model_config: Any) -> Headers:
    if is_talker(model_config):
        shards = shards_of_part(stored, lambda name: talker_name(name) or code2wav_name(name))
    elif not (shards := stored.weight_files()):
        cause = f"Only the cache was searched: {stored.hub_fault}" if stored.hub_fault else None
        raise ValueError(f"{stored.name} has no weight files. {cause or 'Download them.'}")
    headers = stored.headers(shards)
    if not headers:
        report.warnings.append("Tensors were not checked: a .bin file must be downloaded first.")
    report.formats = bytes_by_format(headers, quant_method(model_config.hf_config) or "")
    with _noting(report.warnings, "An MTP draft would not load: "):
        head = stored.headers(set(stored.mtp_head().values()))
        if size := sum(t.nbytes for name, t in head.items() if name.startswith("mtp.")):
            report.draft_heads = {"mtp": size}
    return headers


def _describe_fit(report: Report, caches: list[Cache], flags: dict[str, Any]) -> None:
    """Also lowers the flags with which vLLM would not start on a GPU of this size."""
    tokens, weights, gpu = report.max_model_len or 0, report.weight_bytes, report.gpu_memory_bytes
    needed = report.bytes_per_request = memory.request_bytes(caches, tokens)
    if not (gpu and weights and needed):
        return
    room = max(int(memory.USED_SHARE * gpu) - memory.WORKING_BYTES - weights, 0)
    report.requests_that_fit = room // needed
    if needed > room:
        remedy = "Use a 4-bit checkpoint, a larger GPU or --tensor-parallel-size."
        powers = (1 << bits for bits in range(tokens.bit_length(), 9, -1))
        if shorter := next((n for n in powers if memory.request_bytes(caches, n) <= room), None):
            verb = "Lower it to" if flags.get("max_model_len") else "Add"
            remedy, flags["max_model_len"] = f"{verb} --max-model-len {shorter}.", shorter
        report.problems.append(
            f"A request of {tokens:,} tokens needs {needed / GIB:.1f} GiB of cache, and "
            f"{weights / GIB:.1f} GiB of weights leave {room / GIB:.1f}. {remedy}"
        )
    flags["max_num_seqs"] = memory.fewer_sequences(caches, room, gpu)


def _command(name: str, flags: dict[str, Any]) -> str:
    # vLLM adds the speech routes only for a plugin that is named.
    words = ["VLLM_PLUGINS=vllm_loop_plugin"] * ("config_format" in flags) + ["vllm", "serve", name]
    for key, value in flags.items():
        text = json.dumps(value) if isinstance(value, dict) else str(value)
        words += [f"--{key.replace('_', '-')}", *[text] * (value is not True)] if value else []
    return shlex.join(words)


def _fill(report: Report, stored: Checkpoint, flags: dict[str, Any], length: int | None) -> None:
    config = _configure(stored, flags)
    model_config, is_ours = config.model_config, registry.is_ours(config.model_config)
    plan = _describe_plan(report, model_config)
    report.max_model_len = model_config.max_model_len
    if length:
        with _noting(report.problems):
            report.max_model_len = model_config.get_and_verify_max_len(length)
        flags["max_model_len"] = report.max_model_len
    headers: Headers = {}
    with _noting(report.problems):
        headers = _read_headers(report, stored, model_config)
    with _noting(report.problems, limits=report.warnings), meta_engine.meta_model(config) as model:
        report.weight_bytes, caches = memory.weight_bytes(model, config), memory.caches_of(config)
        for layer in range(plan.num_stored):
            kinds = sorted({cache.kind for cache in caches if cache.layer == layer})
            report.caches.append(" and ".join(kinds) or "no cache")
        report.cache_bytes_per_token = sum(cache.bytes_per_token for cache in caches)
        report.state_bytes_per_sequence = sum(cache.bytes_per_sequence for cache in caches)
        if is_talker(model_config):
            from vllm_loop_plugin.speech.audio.vocoder import build_code2wav

            part = {new: t for name, t in headers.items() if (new := code2wav_name(name))}
            code2wav = build_code2wav(model_config, "meta", part if headers else None)
            report.weight_bytes += memory.weight_bytes(code2wav, config)
        _describe_fit(report, caches, flags)
        if headers:
            meta_engine.load_headers(model, config, headers)
        if headers and model_config.runner_type == "generate" and not is_ours:
            with _noting(report.warnings, "vLLM would load it without an error, but: "):
                meta_engine.audit_headers(model, config, headers)
    with _noting(report.problems):
        if absent := files.check_tokenizer(stored, flags["trust_remote_code"]):
            (report.problems if is_ours else report.warnings).append(absent)
        elif model_config.is_multimodal_model and not flags["language_model_only"]:
            files.check_processor(stored, model_config.hf_config)
    report.command = _command(report.model, flags)


def inspect_model(
    name: str,
    overrides: dict[str, Any],
    gpu_memory_gib: float | None = None,
    max_model_len: int | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    language_model_only: bool = False,
) -> Report:
    report = Report(name, gpu_memory_bytes=int(gpu_memory_gib * GIB) if gpu_memory_gib else None)
    flags = {
        "revision": revision,
        "trust_remote_code": trust_remote_code,
        "language_model_only": language_model_only,
        "hf_overrides": {**overrides},
    }
    register()
    with _noting(report.problems), meta_engine.without_hardware():
        _fill(report, Checkpoint(name, revision), flags, max_model_len)
    report.problems = list(dict.fromkeys(report.problems))
    return report
