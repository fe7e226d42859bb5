"""Runs the loader's checks on a checkpoint's headers."""

import re
from collections.abc import Iterator
from dataclasses import replace

import torch

from vllm_loop_plugin.checkpoint.ledger import Ledger, Needed, Shape
from vllm_loop_plugin.checkpoint.names import FUSED_LAYERS
from vllm_loop_plugin.quantization import NUNCHAKU
from vllm_loop_plugin.quantization.fp4.formats import Fp4Format
from vllm_loop_plugin.quantization.fp4.producers.dialects import scheme_of_layer
from vllm_loop_plugin.quantization.on_disk import ModulesOnDisk
from vllm_loop_plugin.quantization.svdquant import tensors as nunchaku
from vllm_loop_plugin.quantization.svdquant.format import NunchakuFormat
from vllm_loop_plugin.tools.inspect.expected import decoder_prefix
from vllm_loop_plugin.tools.inspect.layers import by_layer, format_of
from vllm_loop_plugin.tools.inspect.model import Model
from vllm_loop_plugin.tools.inspect.source import Header, Headers

_DTYPES = {
    "F8_E4M3": torch.float8_e4m3fn,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
}
_FUSED_WITH = {part: (fused, parts) for fused, parts in FUSED_LAYERS.items() for part in parts}
_NOT_LINEAR = re.compile(r"embed|\.mhc_|\.gate$")
Kinds = dict[str, Shape | None]


def _on_meta(header: Header) -> torch.Tensor:
    return torch.empty(header.shape, dtype=_DTYPES.get(header.dtype, torch.float32), device="meta")


def _spelt_as_on_disk(shapes: dict[str, Shape], headers: Headers) -> dict[str, Shape]:
    """Leaves out a tower whose names vLLM alone knows how to map."""
    ours = decoder_prefix(shapes) or ""
    theirs = decoder_prefix(headers) or ours
    head = next((n[: n.index("lm_head.")] for n in headers if "lm_head." in n), "")
    tower = [name for name in shapes if not name.startswith((ours, "lm_head."))]
    has_tower = 2 * sum(name in headers for name in tower) > len(tower)
    spelt = {}
    for name, shape in shapes.items():
        if name.startswith(ours):
            spelt[theirs + name.removeprefix(ours)] = shape
        elif name.startswith("lm_head."):
            spelt[head + name] = shape
        elif has_tower:
            spelt[name] = shape
    return spelt


class _Quantization:
    """Which tensors stand for a layer's weight."""

    def __init__(self, model: Model, headers: Headers) -> None:
        self._layers, self._on_disk = by_layer(headers), ModulesOnDisk(headers)
        config = model.quantization
        self._is_quantized, self._dialect = bool(config), model.fp4
        is_nunchaku = config.get("quant_method") == NUNCHAKU
        self._nunchaku = NunchakuFormat.parse(config) if is_nunchaku else None

    def needed(self, layer: str, shapes: dict[str, Shape]) -> Iterator[Needed]:
        parent, _, own = layer.rpartition(".")
        fused, parts = _FUSED_WITH.get(own, (own, [own]))
        siblings = [f"{parent}.{part}" if parent else part for part in parts]
        (n, k), has_bias = shapes[f"{layer}.weight"], f"{layer}.bias" in shapes
        if layer not in self._layers and f"{parent}.{fused}" in self._layers:
            layer, n = f"{parent}.{fused}", sum(shapes[f"{name}.weight"][0] for name in siblings)
            siblings = [layer]
        kinds = self._kinds(layer, siblings, n, k, has_bias)
        if has_bias and "bias" not in (kinds or ()):
            yield Needed(f"{layer}.bias", (n,))
        for kind, shape in (kinds or {"weight": (n, k)}).items():
            needed = Needed(f"{layer}.{kind}", shape, is_dense=not kinds)
            if ".experts." in layer and not kinds:
                needed = replace(needed, fused=f"{parent.rpartition('.')[0]}.{fused}")
            yield needed

    def _kinds(
        self, layer: str, siblings: list[str], n: int, k: int, has_bias: bool
    ) -> Kinds | None:
        found = self._layers.get(layer, {})
        if self._nunchaku and (scheme := self._nunchaku.scheme(layer)):
            nunchaku.check_sizes(layer, scheme, n, k)
            nunchaku.check_kinds(layer, found, scheme, has_bias)
            for name, header in found.items():
                kind, sizes = nunchaku.OLDER_NAMES.get(name, name), (n, k, self._nunchaku.rank)
                nunchaku.check_stored(f"{layer}.{name}", kind, _on_meta(header), scheme, *sizes)
            return dict.fromkeys(found)
        if self._dialect and not _NOT_LINEAR.search(layer):
            is_dense = all(map(self._on_disk.is_dense_after_all, siblings))
            spelt = {name: [name] for name in siblings}
            fp4 = None if is_dense else scheme_of_layer(self._dialect, [layer], spelt)
            self._on_disk.check([layer], is_quantized=fp4 is not None)
            if isinstance(fp4, Fp4Format):
                kinds_of_fp4: Kinds = {fp4.codes: (n, k // 2), "weight_scale": (n, k // fp4.group)}
                return kinds_of_fp4 | ({fp4.global_scale: ()} if fp4.global_scale else {})
        if not (self._is_quantized and format_of(found)):
            return None
        # One of vLLM's own formats.
        if "qweight" in found:
            return dict.fromkeys(("qweight", "qzeros", "scales"))
        scale = "weight_scale_inv" if "weight_scale_inv" in found else "weight_scale"
        codes: Kinds = {"weight_packed": None} if "weight_packed" in found else {"weight": (n, k)}
        return codes | {scale: None}


def check_tensors(headers: Headers, shapes: dict[str, Shape], model: Model) -> list[str]:
    """The problems. `shapes` are the dense model's."""
    quantization, unused = model.quantization, model.is_unused
    shapes, problems = _spelt_as_on_disk(shapes, headers), []
    headers = {name: header for name, header in headers.items() if not unused(name)}
    layers, needed = _Quantization(model, headers), []
    for name, shape in shapes.items():
        if unused(name):
            continue
        layer, _, kind = name.rpartition(".")
        if kind not in ("weight", "bias") or len(shapes.get(f"{layer}.weight", ())) != 2:
            needed.append(Needed(name, shape))
        elif kind == "weight":
            try:
                needed += layers.needed(layer, shapes)
            except ValueError as error:
                problems.append(str(error))
    if problems:
        return problems

    may_have_more = bool(quantization.get("transform_config"))
    ledger = Ledger(needed, decoder_prefix(shapes) or "", bool(quantization), may_have_more)
    for name, header in headers.items():
        try:
            ledger.check(name, name, header.shape, _on_meta(header))
        except ValueError as error:
            problems.append(str(error))
    try:
        ledger.refuse_missing(headers, loaded=())
    except ValueError as error:
        problems.insert(0, str(error))
    return problems
