"""From a 16-bit checkpoint to a quantized one, with every check before the long work."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from rich.progress import Progress
from torch import Tensor, nn

from vllm_loop_plugin.quantization.nunchaku.format import HIGHEST_RANK, NunchakuFormat
from vllm_loop_plugin.quantization.nunchaku.tensors import stored_bytes
from vllm_loop_plugin.quantizer.architecture import Architecture
from vllm_loop_plugin.quantizer.companions import check_companions, companion_files
from vllm_loop_plugin.quantizer.decoder import Decoder
from vllm_loop_plugin.quantizer.documents import built_in, read_documents
from vllm_loop_plugin.quantizer.evaluation import kl_divergence
from vllm_loop_plugin.quantizer.layers import quantize_layer
from vllm_loop_plugin.quantizer.output import Output, new_output
from vllm_loop_plugin.quantizer.source import Source
from vllm_loop_plugin.quantizer.statistics import calibrated_layers, visits_before_statistics
from vllm_loop_plugin.quantizer.windows import load_tokenizer, make_windows


@dataclass
class Report:
    original_bytes: int = 0
    written_bytes: int = 0
    weights: int = 0  # of the quantized modules, as are the bits
    bits: int = 0
    stored_bits: int = 0
    held_out_tokens: int = 0
    kl_divergence: float = 0.0


def target_format(name: str, rank: int) -> NunchakuFormat:
    if name == "awq":
        return NunchakuFormat(rank=0, awq_layers=("re:.*",))
    return NunchakuFormat(name.removeprefix("svdquant-"), rank)


@torch.no_grad()
def quantize(
    model: str, folder: Path, target: NunchakuFormat, calibration: Path | None, progress: Progress
) -> Report:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

    def task(description: str, steps: int) -> Callable[[], None]:
        added = progress.add_task(description, total=steps, visible=steps > 0)
        return functools.partial(progress.advance, added)

    with new_output(folder) as output:
        documents = read_documents(calibration) if calibration else built_in("calibration")
        source = Source(model)
        source.refuse_quantized()
        architecture = Architecture.parse(source.config)
        _check_rank(target.rank, architecture.text.hidden_size)
        check_companions(source.folder)
        tokenizer = load_tokenizer(source.folder, architecture.config)
        windows = make_windows(documents, tokenizer, architecture.text)
        held_out = make_windows(built_in("held_out"), tokenizer, architecture.text)
        decoder = Decoder(source, architecture, device)  # downloads the weights
        output.require_space(_expected_size(decoder, target))
        for file in companion_files(source.folder):
            is_private = calibration and file.samefile(calibration)
            if not is_private and file not in source.weight_files:
                output.copy(file, file.relative_to(source.folder))

        where = torch.cuda.get_device_name() if device.type == "cuda" else "the CPU"
        progress.console.print(f"Calibrating on {windows.numel():,} tokens, on {where}.")
        progress.start()  # not sooner: the download has bars of its own
        report = _write(decoder, windows, target, output, task)

    advance = task("Comparing", len(decoder.plan.visits))
    report.kl_divergence = kl_divergence(decoder, Source(str(folder)), held_out, advance)
    report.held_out_tokens = held_out.numel()
    return report


def _check_rank(rank: int, hidden_size: int) -> None:
    highest = min(hidden_size // 2, HIGHEST_RANK)  # there a branch is as large as a square matrix
    if rank > highest:
        raise ValueError(
            f"--rank is {rank}, too high for a hidden size of {hidden_size}. "
            f"Set it to at most {highest}."
        )


def _expected_size(decoder: Decoder, target: NunchakuFormat) -> int:
    """In bytes, as if no linear layer stayed dense."""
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
    task: Callable[[str, int], Callable[[], None]],
) -> Report:
    source, report = decoder.source, Report()
    unchanged, ignored = dict.fromkeys(source.names), []
    advance_loop = task("Running the loop", visits_before_statistics(decoder.plan))
    advance = task("Quantizing layers", decoder.plan.num_stored)
    for index, layer, inputs in calibrated_layers(decoder, windows, advance_loop):
        prefix = decoder.layer_prefix(index)
        result = quantize_layer(layer, inputs, target, decoder.architecture.dtype)
        output.add({prefix + name: tensor for name, tensor in result.tensors.items()})
        for name in (*result.tensors, *(f"{module}.weight" for module in result.quantized)):
            unchanged.pop(prefix + name, None)
        ignored += [prefix + module for module in result.dense]
        report.weights += result.weights
        report.bits += result.bits
        report.stored_bits += result.stored_bits
        advance()
    if not report.weights:
        raise ValueError("AWQ holds no layer of this size. Use --format svdquant-int4.")
    for name in unchanged:  # a copy, since a pickle's tensors may share memory
        output.add({name: source[name].clone(memory_format=torch.contiguous_format)})
    quantization_config = replace(target, ignore=tuple(ignored)).to_dict()
    output.finish(source.config | {"quantization_config": quantization_config})
    report.original_bytes, report.written_bytes = source.weight_bytes, output.tensor_bytes
    return report
