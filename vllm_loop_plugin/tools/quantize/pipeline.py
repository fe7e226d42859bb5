"""Quantizes a 16-bit checkpoint, after running every check that can be made up front."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from vllm_loop_plugin.families.ordinary import OrdinaryDecoders
from vllm_loop_plugin.loop.export_format import export_config
from vllm_loop_plugin.quantization.svdquant.format import HIGHEST_RANK
from vllm_loop_plugin.tools.folders.companions import PROCESSORS, companion_files, left_behind
from vllm_loop_plugin.tools.folders.output import Output, new_output
from vllm_loop_plugin.tools.folders.source import DESCRIPTIONS, Source
from vllm_loop_plugin.tools.plans.given import GivenPlan
from vllm_loop_plugin.tools.progress import Progress
from vllm_loop_plugin.tools.quantize import inventory
from vllm_loop_plugin.tools.quantize.architecture import Architecture
from vllm_loop_plugin.tools.quantize.calibration.built_in import built_in
from vllm_loop_plugin.tools.quantize.calibration.windows import (
    load_tokenizer,
    make_windows,
    tokenizer_needs_code,
)
from vllm_loop_plugin.tools.quantize.decoder import Decoder
from vllm_loop_plugin.tools.quantize.evaluation import kl_divergence
from vllm_loop_plugin.tools.quantize.layers import quantize_layer
from vllm_loop_plugin.tools.quantize.statistics import calibrated_layers, visits_before_last_pass
from vllm_loop_plugin.tools.quantize.targets.base import Target
from vllm_loop_plugin.tools.quantize.targets.compressed import CompressedNvfp4
from vllm_loop_plugin.tools.quantize.targets.nunchaku import Awq, SvdQuant
from vllm_loop_plugin.tools.text.chats import Document
from vllm_loop_plugin.tools.text.columns import quoted_list
from vllm_loop_plugin.tools.text.documents import read_documents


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


def target_format(name: str, rank: int) -> Target:
    if name.startswith("svdquant-"):
        return SvdQuant(name.removeprefix("svdquant-"), rank)
    return Awq() if name == Awq.name else CompressedNvfp4()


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
    target: Target,
    documents: Sequence[Document],
    progress: Progress,
    revision: str | None = None,
    plan: GivenPlan | None = None,
) -> Report:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with new_output(folder) as output:
        source = Source(model, revision)
        source.refuse_quantized()
        if plan:  # from here on, the source is a looped model like any other
            source.config["loop_settings"] = plan.loop_settings(source.config)
        architecture = Architecture.of(source)
        _check_kinds_of_layer(architecture)
        _check_rank(target.rank, architecture.text.hidden_size)
        companion_files(source.folder, source.config)  # fails early on a broken file
        tokenizer = load_tokenizer(source.folder, architecture.config)
        windows = make_windows(documents, tokenizer, architecture.text)
        held_out = make_windows(built_in("held_out"), tokenizer, architecture.text)

        inventory.use_published_names(source, architecture)  # downloads the weights
        decoder = Decoder(source, architecture, device)
        inventory.check_beside_decoder(source, architecture, decoder.tensor_names)
        _check_shapes(decoder, target)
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
        read = target.reader(Source(str(output.staging)), device)
        advance = progress.task("Comparing", len(decoder.plan.visits))
        report.kl_divergence = kl_divergence(decoder, read, held_out, advance)
        output.publish()
    all_flags = (*flags, *(() if architecture.family else target.serving_flags))
    return replace(report, held_out_tokens=held_out.numel(), serving_flags=all_flags)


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


def _check_kinds_of_layer(architecture: Architecture) -> None:
    """vLLM would not start the result of a hybrid model's plan that leaves out one kind."""
    kinds = getattr(architecture.text, "layer_types", None) or ()
    if "linear_attention" in kinds:
        for kind in set(kinds) - {kinds[layer] for layer in architecture.plan.visits}:
            raise ValueError(
                f"The plan visits no {kind} layer, and vLLM needs one of each kind in a hybrid "
                f"model. Add one, such as layer {kinds.index(kind)}."
            )


def _check_rank(rank: int, hidden_size: int) -> None:
    # At half the hidden size, the low-rank correction is as large as a square weight matrix.
    highest = min(hidden_size // 2, HIGHEST_RANK)
    if rank > highest:
        raise ValueError(
            f"--rank is {rank}, too high for a hidden size of {hidden_size}. "
            f"Set it to at most {highest}."
        )


def _linear_weights(decoder: Decoder) -> Iterator[tuple[str, torch.Size]]:
    """The name and the shape of each linear module's weight in the stored layers."""
    for index in range(decoder.plan.num_stored):
        for name, module in decoder.empty_layer(index).named_modules():
            if isinstance(module, nn.Linear):
                yield f"{decoder.layer_prefix(index)}{name}.weight", module.weight.shape


def _check_shapes(decoder: Decoder, target: Target) -> None:
    """A few layers may stay in 16 bits. If most weights did, the result would be no 4-bit model."""
    shapes = dict(_linear_weights(decoder))

    def unfit(target: Target) -> dict[str, torch.Size]:
        return {name: shape for name, shape in shapes.items() if not target.holds(*shape)}

    left = unfit(target)
    share = sum(map(math.prod, left.values())) / sum(map(math.prod, shapes.values()))
    if share > 0.5:
        name, (outputs, inputs) = next(iter(left.items()))
        size, multiple = (inputs, target.multiples[1])
        if inputs % multiple == 0:
            size, multiple = outputs, target.multiples[0]
        others = (target_format(other, 0) for other in ("nvfp4", "svdquant-int4"))
        raise ValueError(
            f"--format {target.name} cannot hold {share:.0%} of this model's weights: {name} has "
            f"shape {[outputs, inputs]}, and {size} is no multiple of {multiple}. Use --format "
            f"{' or '.join(other.name for other in others if not unfit(other))}."
        )


def _expected_size(decoder: Decoder, target: Target) -> int:
    """Estimates the output's size in bytes."""
    size = decoder.source.weight_bytes
    for name, shape in _linear_weights(decoder):
        if target.holds(*shape):
            size -= decoder.source[name].nbytes - target.stored_bytes(*shape)
    return size


def _write(
    decoder: Decoder,
    windows: Tensor,
    target: Target,
    output: Output,
    progress: Progress,
) -> Report:
    source, report = decoder.source, Report()
    unchanged, ignored = dict.fromkeys(source.names), []
    advance_loop = progress.task("Running the loop", visits_before_last_pass(decoder))
    advance = progress.task("Quantizing layers", decoder.plan.num_stored)
    for index, layer, inputs in calibrated_layers(decoder, windows, advance_loop):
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
    for name in unchanged:  # cloned, since tensors from a .bin file may share memory
        output.add({name: source[name].clone(memory_format=torch.contiguous_format)})
    quantization_config = target.config(ignored, decoder.architecture)
    config = source.config | {"quantization_config": quantization_config}
    if isinstance(decoder.architecture.family, OrdinaryDecoders):  # other tools would drop its plan
        config = export_config(config, config["loop_settings"])
    output.finish(config)
    report.original_bytes, report.written_bytes = source.weight_bytes, output.tensor_bytes
    return report
