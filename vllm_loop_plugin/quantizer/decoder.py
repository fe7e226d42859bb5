"""A language model that is never whole: each layer is read when it is needed, and run in FP32.

transformers' own model, with its layers tapped, supplies what lies around them: embedding, masks,
rotations, final norm and any scaling of the logits.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from vllm_loop_plugin.checkpoint.ledger import PLAIN_DTYPES
from vllm_loop_plugin.quantizer.architecture import Architecture
from vllm_loop_plugin.quantizer.routed import RoutedLayer
from vllm_loop_plugin.quantizer.source import Source

States = list[Tensor]  # batches [windows, tokens, ...], on the CPU

_EMBEDDING = "embed_tokens.weight"
_REMEDY = "Check that config.json describes these weights, or download them again."
_BATCH_TOKENS = {"cpu": 1024, "cuda": 4096}


class _Head(nn.Module):
    """Widens a slab of rows at a time, since a head can be as large as many layers."""

    def __init__(self, weight: Tensor, device: torch.device) -> None:
        super().__init__()
        self.slabs, self.device = weight.split(8192), device

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.device)
        return torch.cat([x @ slab.to(self.device).float().T for slab in self.slabs], dim=-1)


class Decoder:
    def __init__(self, source: Source, architecture: Architecture, device: torch.device) -> None:
        self.source, self.architecture, self.device = source, architecture, device
        self.plan, self.prefix = architecture.plan, _find_prefix(source)
        self._shell = architecture.empty_model()
        self._calls: dict[int, tuple[Tensor, Any, Any]] = {}
        self._last_state: Tensor | None = None
        self._fill_shell()
        for index in range(self.plan.num_stored):
            self._check_layer(index)
            self._shell.model.layers[index].forward = functools.partial(self._tap, index)

    def layer_prefix(self, index: int) -> str:
        return f"{self.prefix}layers.{index}."

    def empty_layer(self, index: int) -> nn.Module:
        routers = self.architecture.routers
        with torch.device("meta"):
            layer = type(self._shell.model.layers[index])(self._shell.config, index)
            if routers is not None and index in routers.layers:
                layer = RoutedLayer(layer, index, routers)
        return layer.eval().requires_grad_(False)

    def layer(
        self, index: int, read: Callable[[str, torch.Size], Tensor] | None = None
    ) -> nn.Module:
        """`read` gives a tensor by name and shape, in place of the source."""
        layer, tensors = self.empty_layer(index), {}
        for own_name, empty in layer.state_dict().items():
            name = self.layer_prefix(index) + own_name
            tensor = self.source[name] if read is None else read(name, empty.shape)
            tensors[own_name] = tensor.to(self.device).to(torch.float32, copy=True)
            if not tensors[own_name].sum().isfinite():
                raise ValueError(f"Tensor {name} holds NaN or infinity. Download the model again.")
        layer.load_state_dict(tensors, assign=True)
        return layer

    def embed(self, windows: Tensor) -> States:
        """From token ids [windows, tokens] to the first layer's inputs."""
        size = max(_BATCH_TOKENS[self.device.type] // windows.shape[1], 1)
        return [self._call_layers(batch)[0][0] for batch in windows.split(size)]

    def run(self, layer: nn.Module, index: int, states: States) -> None:
        """Replaces each batch by the layer's output."""
        _, args, kwargs = self._calls_for(states[0].shape[1])[index]
        args, kwargs = tree_map_only(Tensor, lambda t: t.to(self.device), (args, kwargs))
        for batch, state in enumerate(states):
            states[batch] = layer(state.to(self.device), *args, **kwargs).cpu()

    def logits(self, state: Tensor) -> Tensor:
        """From the last layer's output [tokens, hidden], on the device."""
        self._last_state = state[None]
        try:
            return self._shell(inputs_embeds=state[None], use_cache=False).logits[0]
        finally:
            self._last_state = None

    def _tap(self, index: int, state: Tensor, *args: object, **kwargs: object) -> Tensor:
        self._calls[index] = (state, args, kwargs)
        return state if self._last_state is None else self._last_state

    def _call_layers(self, tokens: Tensor) -> dict[int, tuple[Tensor, Any, Any]]:
        """The arguments that each layer would get."""
        model, self._calls = self._shell.model, {}
        model(inputs_embeds=model.embed_tokens(tokens).float(), use_cache=False)
        return self._calls

    def _calls_for(self, length: int) -> dict[int, tuple[Tensor, Any, Any]]:
        """No window is padded, so one window's masks and rotations serve every batch."""
        return self._call_layers(torch.zeros(1, length, dtype=torch.long))

    def _fill_shell(self) -> None:
        shell, model = self._shell, self._shell.model
        for child, module in model.named_children():
            if module is model.layers:
                continue
            for name, empty in list(module.named_parameters(recurse=False)):
                tensor = self._read(f"{self.prefix}{child}.{name}", empty.shape)
                setattr(module, name, nn.Parameter(tensor, requires_grad=False))
            _compute_buffers(shell, module)
        heads = [name for name in self.source.names if name.endswith("lm_head.weight")]
        configs = (self.architecture.config, self.architecture.text)
        is_tied = not heads and any(getattr(c, "tie_word_embeddings", False) for c in configs)
        name = (
            self.prefix + _EMBEDDING if is_tied else min(heads, key=len, default="lm_head.weight")
        )
        shell.lm_head = _Head(self._read(name, shell.lm_head.weight.shape), self.device)

    def _check_layer(self, index: int) -> None:
        prefix, expected = self.layer_prefix(index), self.empty_layer(index).state_dict()
        for name, empty in expected.items():
            self._read(prefix + name, empty.shape)
        for name in self.source.names:
            is_extra = name.startswith(prefix) and name.removeprefix(prefix) not in expected
            is_beyond = name.startswith(self.layer_prefix(self.plan.num_stored))
            if (is_extra or is_beyond) and not name.endswith("inv_freq"):
                raise ValueError(f"Tensor {name} is unexpected. {_REMEDY}")

    def _read(self, name: str, shape: Iterable[int]) -> Tensor:
        if name not in self.source:
            raise ValueError(f"The checkpoint lacks {name}. {_REMEDY}")
        tensor = self.source[name]
        if tensor.dtype not in PLAIN_DTYPES:
            raise ValueError(
                f"Tensor {name} is {tensor.dtype}, so the model is already quantized. "
                "Quantize the 16-bit model that it was made from."
            )
        if list(tensor.shape) != list(shape):
            raise ValueError(
                f"Tensor {name} has shape {list(tensor.shape)}, but the config needs "
                f"{list(shape)}. {_REMEDY}"
            )
        return tensor


def _find_prefix(source: Source) -> str:
    """Such as `model.` or `model.language_model.`."""
    for name in source.names:
        if name.endswith(_EMBEDDING) and "mtp." not in name:
            return name.removesuffix(_EMBEDDING)
    raise ValueError(f"The checkpoint lacks model.{_EMBEDDING}. {_REMEDY}")


def _compute_buffers(model: Any, module: nn.Module) -> None:
    """Such as rotary frequencies. transformers sets them with the weights, which must stay."""
    buffers = dict(module.named_buffers(recurse=False))
    if not buffers:
        return
    weights = dict(module.named_parameters(recurse=False))
    for name, weight in weights.items():
        setattr(module, name, nn.Parameter(weight.to("meta"), requires_grad=False))
    for name, buffer in buffers.items():
        setattr(module, name, torch.empty_like(buffer, device="cpu"))
    model._init_weights(module)
    for name, weight in weights.items():
        setattr(module, name, weight)
