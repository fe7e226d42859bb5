"""Quantizes a 16-bit checkpoint, after running every check that can be made up front."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from vllm_loop_plugin.quantization.svdquant.format import HIGHEST_RANK, NunchakuFormat
from vllm_loop_plugin.quantization.svdquant.tensors import stored_bytes
from vllm_loop_plugin.tools.quantize import inventory
from vllm_loop_plugin.tools.quantize.architecture import Architecture
from vllm_loop_plugin.tools.quantize.calibration.chats import Document
from vllm_loop_plugin.tools.quantize.calibration.columns import quoted_list
from vllm_loop_plugin.tools.quantize.calibration.documents import built_in, read_documents
from vllm_loop_plugin.tools.quantize.calibration.windows import (
    load_tokenizer,
    make_windows,
    tokenizer_needs_code,
)
from vllm_loop_plugin.tools.quantize.companions import PROCESSORS, companion_files, left_behind
from vllm_loop_plugin.tools.quantize.decoder import Decoder
from vllm_loop_plugin.tools.quantize.evaluation import kl_divergence
from vllm_loop_plugin.tools.quantize.layers import quantize_layer
from vllm_loop_plugin.tools.quantize.output import Output, new_output
from vllm_loop_plugin.tools.quantize.progress import Progress
from vllm_loop_plugin.tools.quantize.source import DESCRIPTIONS, Source
from vllm_loop_plugin.tools.quantize.statistics import calibrated_layers


@dataclass
class Report:
    original_bytes: int = 0
    written_bytes: int = 0
    weights: int = 0  # this and the bit counts cover only the quantized modules
    bits: int = 0
    stored_bits: int = 0
    held_out_tokens: int = 0
    kl_divergence: float = 0.0
    serving_flags: tuple[str, ...] = ()


def target_format(name: str, rank: int) -> NunchakuFormat:
    if name == "awq":
        return NunchakuFormat(rank=0, awq_layers=("re:.*",), version=2)
    return NunchakuFormat(name.removeprefix("svdquant-"), rank)


def calibration_documents(
    name: str | None, columns: Sequence[str], progress: Progress
) -> list[Document]:
    if name is None:
        return built_in("calibration")
    documents, unused = read_documents(name, columns)
    if unused:
        progress.say(f"Columns not calibrated on: {quoted_list(unused)}.")
    return documents


@torch.no_grad()
def quantize(
    model: str,
    folder: Path,
    target: NunchakuFormat,
    documents: Sequence[Document],
    progress: Progress,
    revision: str | None = None,
) -> Report:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with new_output(folder) as output:
        source = Source(model, revision)
        source.refuse_quantized()
        architecture = Architecture.of(source)
        _check_rank(target.rank, architecture.text.hidden_size)
        companion_files(source.folder, source.config)  # fails early on a broken file
        tokenizer = load_tokenizer(source.folder, architecture.config)
        windows = make_windows(documents, tokenizer, architecture.text)
        held_out = make_windows(built_in("held_out"), tokenizer, architecture.text)

        inventory.use_published_names(source, architecture)  # downloads the weights
        decoder = Decoder(source, architecture, device)
        inventory.check_beside_decoder(source, architecture, decoder.tensor_names)
        output.require_space(_expected_size(decoder, target))
        copied = _copy_companions(source, output, progress)
        flags = _serving_flags(source, architecture)
        for flag, reason in flags.items():
            progress.say(f"The result will need {flag}: {reason}.")
        progress.say(f"Checking {source.weight_bytes / 1e6:,.1f} MB of weights.")
        inventory.check_values(source, copied, architecture.dtype)

        where = torch.cuda.get_device_name() if device.type == "cuda" else "the CPU"
        progress.say(f"Calibrating on {windows.numel():,} tokens, on {where}.")
        report = _write(decoder, windows, target, output, progress)
        written = Source(str(output.staging))
        advance = progress.task("Comparing", len(decoder.plan.visits))
        report.kl_divergence = kl_divergence(decoder, written, held_out, advance)
        output.publish()
    return replace(report, held_out_tokens=held_out.numel(), serving_flags=tuple(flags))


def _copy_companions(source: Source, output: Output, progress: Progress) -> list[Path]:
    folder = source.folder
    copied = [f for f in companion_files(folder, source.config) if f not in source.weight_files]
    for file in copied:
        output.copy(file, file.relative_to(folder))
    used = [*copied, *source.weight_files, *(folder / name for name in DESCRIPTIONS)]
    if left := left_behind(folder, used):
        progress.say(f"Not copied, since serving does not need them: {', '.join(left)}")
    return copied


def _serving_flags(source: Source, architecture: Architecture) -> dict[str, str]:
    """The flags that vLLM needs to serve the original and the result, each with its reason."""
    flags = {}
    if inventory.lacks_tower(source, architecture):
        flags["--language-model-only"] = "the config has a vision tower, and the weights have none"
    elif architecture.names.towers and not any((source.folder / n).is_file() for n in PROCESSORS):
        flags["--language-model-only"] = f"the model has no {PROCESSORS[0]} to read images with"
    if tokenizer_needs_code(source.folder, architecture.config):
        flags["--trust-remote-code"] = "the tokenizer is the checkpoint's own code"
    return flags


def _check_rank(rank: int, hidden_size: int) -> None:
    # At half the hidden size, the low-rank correction is as large as a square weight matrix.
    highest = min(hidden_size // 2, HIGHEST_RANK)
    if rank > highest:
        raise ValueError(
            f"--rank is {rank}, too high for a hidden size of {hidden_size}. "
            f"Set it to at most {highest}."
        )


def _expected_size(decoder: Decoder, target: NunchakuFormat) -> int:
    """Estimates the output's size in bytes, assuming that every linear layer is quantized."""
    size = decoder.source.weight_bytes
    for index in range(decoder.plan.num_stored):
        for own_name, module in decoder.empty_layer(index).named_modules():
            name = decoder.layer_prefix(index) + own_name
            if isinstance(module, nn.Linear) and (scheme := target.scheme(name)):
                written = stored_bytes(scheme, module.out_features, module.in_features, target.rank)
                size -= decoder.source[f"{name}.weight"].nbytes - written
    return size


def _write(
    decoder: Decoder,
    windows: Tensor,
    target: NunchakuFormat,
    output: Output,
    progress: Progress,
) -> Report:
    source, report = decoder.source, Report()
    unchanged, ignored = dict.fromkeys(source.names), []
    advance = progress.task("Quantizing layers", decoder.plan.num_stored)
    for index, layer, inputs in calibrated_layers(decoder, windows, progress.task):
        prefix = decoder.layer_prefix(index)
        result = quantize_layer(layer, inputs, target, decoder.architecture.dtype)
        output.add({prefix + name: tensor for name, tensor in result.tensors.items()})
        for name in (*result.tensors, *(f"{module}.weight" for module in result.quantized)):
            unchanged.pop(prefix + name, None)
        ignored += [prefix + module for module in result.unquantized]
        report.weights += result.weights
        report.bits += result.bits
        advance()
    report.stored_bits = 8 * output.tensor_bytes  # so far, it has only the quantized modules
    if not report.weights:
        raise ValueError("AWQ supports none of the layer shapes. Use --format svdquant-int4.")
    for name in unchanged:  # cloned, since tensors from a .bin file may share memory
        output.add({name: source[name].clone(memory_format=torch.contiguous_format)})
    quantization_config = replace(target, ignore=tuple(ignored)).to_dict()
    output.finish(source.config | {"quantization_config": quantization_config})
    report.original_bytes, report.written_bytes = source.weight_bytes, output.tensor_bytes
    return report
