"""Runs a language model one layer at a time, in FP32, and reads each layer only when it is needed.

A transformers model whose layers only record their arguments (the shell) supplies the rest: the
embedding, attention masks, RoPE, the final norm and any scaling of the logits.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from vllm_loop_plugin.checkpoint.tied_head import ties_head
from vllm_loop_plugin.tools.quantize.architecture import Architecture
from vllm_loop_plugin.tools.quantize.inventory import read_checked
from vllm_loop_plugin.tools.quantize.source import Source

States = list[Tensor]  # batches [windows, tokens, ...], on the CPU

_BATCH_TOKENS = {"cpu": 1024, "cuda": 4096}


class _Head(nn.Module):
    """Upcasts a few rows at a time, since an LM head can be as large as many layers."""

    def __init__(self, weight: Tensor, device: torch.device) -> None:
        super().__init__()
        self.slabs, self.device = weight.split(8192), device

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.device)
        return torch.cat([x @ slab.to(self.device).float().T for slab in self.slabs], dim=-1)


class Decoder:
    """The source's tensors must have the names of `architecture.names`."""

    def __init__(self, source: Source, architecture: Architecture, device: torch.device) -> None:
        self.source, self.architecture, self.device = source, architecture, device
        self.plan, self._names = architecture.plan, architecture.names
        self.tensor_names: set[str] = set()  # all that the language model is made of
        self._shell = architecture.empty_model()
        self._calls: dict[int, tuple[Tensor, Any, Any]] = {}
        self._last_state: Tensor | None = None
        self._fill_shell()
        for index in range(self.plan.num_stored):
            for name, empty in self.empty_layer(index).state_dict().items():
                self._read(self.layer_prefix(index) + name, empty.shape)
            self._shell.model.layers[index].forward = functools.partial(self._tap, index)

    def layer_prefix(self, index: int) -> str:
        return f"{self._names.decoder}layers.{index}."

    def empty_layer(self, index: int) -> nn.Module:
        family, served = self.architecture.family, self.architecture.served
        with torch.device("meta"):
            layer = type(self._shell.model.layers[index])(self._shell.config, index)
            if family is not None:
                layer = family.reference_layer(served, layer, index)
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
        layer.load_state_dict(tensors, assign=True)
        return layer

    def embed(self, windows: Tensor) -> States:
        """From token ids [windows, tokens] to the first layer's inputs."""
        size = max(_BATCH_TOKENS[self.device.type] // windows.shape[1], 1)
        return [self._call_layers(batch)[0][0] for batch in windows.split(size)]

    def run(self, layer: nn.Module, index: int, states: States) -> None:
        """Replaces each batch by the layer's output."""
        # No window is padded, so one window's masks and RoPE tables serve every batch.
        window = torch.zeros(1, states[0].shape[1], dtype=torch.long)
        _, args, kwargs = self._call_layers(window)[index]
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

    def _fill_shell(self) -> None:
        shell, model = self._shell, self._shell.model
        for child, module in model.named_children():
            if module is model.layers:
                continue
            for name, empty in list(module.named_parameters(recurse=False)):
                tensor = self._read(f"{self._names.decoder}{child}.{name}", empty.shape)
                setattr(module, name, nn.Parameter(tensor, requires_grad=False))
            _compute_buffers(shell, module)
        # As in transformers, a stored head wins over `tie_word_embeddings`.
        is_tied = ties_head(self.architecture.config) and self._names.head not in self.source
        name = self._names.embedding if is_tied else self._names.head
        shell.lm_head = _Head(self._read(name, shell.lm_head.weight.shape), self.device)

    def _read(self, name: str, shape: torch.Size) -> Tensor:
        self.tensor_names.add(name)
        return read_checked(self.source, name, shape)


def _compute_buffers(model: Any, module: nn.Module) -> None:
    """Fills buffers such as RoPE's frequencies, without letting transformers reset weights."""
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
