"""What each 4-bit format costs a model, as the KL divergence from the original on prose.

    python -m benchmarks.quality TEXT_FILE... [--model NAME] [--formats NAME...]
        [--checkpoints FOLDER]

The checkpoints are made by `vllm-loop quantize` with its defaults, and timed. Those that are in
FOLDER already are used as they are. Models run in transformers, in FP32.
"""

import argparse
import functools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn

from tests.support import SMOLLM, quantizer
from vllm_loop_plugin.kernels.w4.svdquant import reference

WINDOWS, WINDOW = 8, 512


def read_windows(path: Path, tokenizer: Callable) -> Tensor:
    """Evenly spaced over the text, with its lines unwrapped."""
    paragraphs = path.read_text(errors="ignore").split("\n\n")
    text = "\n\n".join(" ".join(paragraph.split()) for paragraph in paragraphs)
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) < WINDOWS * WINDOW:
        sys.exit(f"{path} has {len(tokens)} tokens. Give at least {WINDOWS * WINDOW}.")
    return tokens.unfold(0, WINDOW, len(tokens) // WINDOWS)[:WINDOWS]


def texts_and_model_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("texts", nargs="+", type=Path)
    parser.add_argument("--model", default=SMOLLM)
    return parser


def read_model(name: str, paths: list[Path]) -> tuple[nn.Module, list[Tensor]]:
    """The model in FP32, and each text's windows."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return model, [read_windows(path, tokenizer) for path in paths]


def make_checkpoint(model: str, format: str, folder: Path) -> None:
    program = [sys.executable, "-c", "from vllm_loop_plugin.cli import app; app()"]
    start = time.perf_counter()
    subprocess.run([*program, "quantize", model, folder, "--format", format], check=True)
    print(f"{format} took {time.perf_counter() - start:.0f} s", file=sys.stderr)


def bits_per_weight(weights: dict[str, reference.Weight]) -> float:
    """A smoothing or a down-projection that several modules share counts once."""
    parts = {}
    for name, weight in weights.items():
        own = (weight.scales, weight.offsets, weight.up)
        parts |= {(name, i): t.nbytes for i, t in enumerate(own) if t is not None}
        shared = (t for t in (weight.smoothing, weight.down) if t is not None)
        parts |= {(name.rpartition(".")[0], t.float().numpy().tobytes()): t.nbytes for t in shared}
    return 4 + 8 * sum(parts.values()) / sum(w.codes.numel() for w in weights.values())


def _with_4_bit_inputs(weight: reference.Weight, x: Tensor) -> Tensor:
    return reference.linear(x.to(weight.smoothing.dtype), weight, activation_bits=4).float()


def variants(
    model: nn.Module, name: str, formats: list[str], checkpoints: Path
) -> Iterator[tuple[str, float]]:
    """Turns the model into each variant in turn, and yields its label and bits per weight."""
    linears = {
        path: module
        for path, module in model.named_modules()
        if isinstance(module, nn.Linear) and ".layers." in path
    }
    original = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    for label, bits, rounded in [
        ("Plain int4, groups of 64", 4.25, quantizer.plain_int4),
        ("Plain NVFP4", 4.5, quantizer.plain_nvfp4),
    ]:
        for path, module in linears.items():
            module.weight.copy_(rounded(original[f"{path}.weight"]))
        yield label, bits
    for format in formats:
        folder = checkpoints / format
        if not (folder / "config.json").is_file():
            make_checkpoint(name, format, folder)
        stored = {key: t for key, t in original.items() if key != "lm_head.weight"}
        model.load_state_dict(quantizer.twin_tensors(stored, folder), strict=False)
        if format == "nvfp4":
            yield "`nvfp4`", 4.5
            continue
        weights = quantizer.stored_weights(stored, folder)
        yield f"`{format}`", bits_per_weight(weights)
        if format != "awq":
            for path, weight in weights.items():
                linears[path].forward = functools.partial(_with_4_bit_inputs, weight)
            yield f"`{format}`, 4-bit activations", bits_per_weight(weights)
            for path in weights:
                del linears[path].forward


@torch.no_grad()
def main() -> None:
    parser = texts_and_model_parser(__doc__)
    formats = quantizer.ALL_FORMATS
    parser.add_argument("--formats", nargs="+", choices=formats, default=formats)
    parser.add_argument("--checkpoints", type=Path)
    args = parser.parse_args()
    model, texts = read_model(args.model, args.texts)

    def log_probs(window: Tensor) -> Tensor:
        return model(window[None], use_cache=False).logits[0].log_softmax(-1)

    expected = [[log_probs(window) for window in windows] for windows in texts]
    print("| Weights | Bits per weight |", " | ".join(path.name for path in args.texts), "|")
    print("|---" * (2 + len(texts)) + "|")
    baseline = None
    with tempfile.TemporaryDirectory() as scratch:
        checkpoints = args.checkpoints or Path(scratch)
        for label, bits in variants(model, args.model, args.formats, checkpoints):
            divergences = [
                sum(map(quantizer.kl, rows, map(log_probs, windows))) / WINDOWS
                for rows, windows in zip(expected, texts, strict=True)
            ]
            baseline = baseline or divergences
            cells = (f"{d:.4f} ({d / b:.3f}x)" for d, b in zip(divergences, baseline, strict=True))
            print(f"| {label} | {bits:.2f} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
