"""Runs a language model one layer at a time, in FP32, and reads each layer only when it is needed.

A transformers model whose layers only record their arguments (the shell) supplies the rest: the
embedding, attention masks, RoPE, the final norm and any scaling of the logits. A looped
family's `Reference` supplies what runs between the layers.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from vllm_loop_plugin.loop.plan import Visit
from vllm_loop_plugin.loop.reference import State
from vllm_loop_plugin.loop.scaling import LayerCall, scale_updates
from vllm_loop_plugin.tools.folders.source import Source
from vllm_loop_plugin.tools.quantize.architecture import Architecture
from vllm_loop_plugin.tools.quantize.inventory import read_checked

States = list[State]  # one for each batch of windows, on the CPU
Reader = Callable[[str, torch.Size], Tensor]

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
        self.visits = [step for step in self.plan.steps if isinstance(step, Visit)]
        self.tensor_names: set[str] = set()  # all that the language model is made of
        self._shell = architecture.empty_model()
        self._calls: dict[int, tuple[Tensor, Any, Any]] = {}
        self._last_state: Tensor | None = None
        self._fill_shell()
        self._reference = copy.deepcopy(architecture.reference)
        self._fill(self._reference, self._names.decoder, self._read)
        for index in range(self.plan.num_stored):
            for name, empty in self.empty_layer(index).state_dict().items():
                self._read(self.layer_prefix(index) + name, empty.shape)
            self._shell.model.layers[index].forward = functools.partial(self._tap, index)

    def layer_prefix(self, index: int) -> str:
        return self._names.prefix(f"layers.{index}")

    def empty_layer(self, index: int) -> nn.Module:
        with torch.device("meta"):
            layer = type(self._shell.model.layers[index])(self._shell.config, index)
            return self._reference.stored_layer(layer, index)

    def layer(self, index: int, read: Reader | None = None) -> nn.Module:
        """`read` gives a tensor by name and shape, in place of the source."""
        layer = self.empty_layer(index)
        self._fill(layer, self.layer_prefix(index), read or self._read)
        return layer

    def embed(self, windows: Tensor) -> States:
        """From token ids [windows, tokens] to the first layer's inputs."""
        size = max(_BATCH_TOKENS[self.device.type] // windows.shape[1], 1)
        return [
            {"tokens": ids, "hidden": self._call_layers(ids)[0][0]} for ids in windows.split(size)
        ]

    def run(self, layer: nn.Module, visit: Visit, states: States) -> None:
        """Replaces each batch's state by the one after the visit."""
        # No window is padded, so one window's masks and RoPE tables serve every batch.
        window = torch.zeros(1, states[0]["tokens"].shape[1], dtype=torch.long)
        hidden, args, kwargs = self._call_layers(window)[visit.layer]
        if visit.scale != 1:
            layer = copy.copy(layer)
            scale_updates(layer, LayerCall((hidden, *args), kwargs, [hidden]), visit.scale)
        args, kwargs = _moved((args, kwargs), self.device)
        for batch, state in enumerate(states):
            state = self._reference.before(visit, _moved(state, self.device))
            hidden = layer(state["hidden"], *args, **kwargs)
            states[batch] = _moved(state | {"hidden": hidden}, "cpu")

    def outputs(self, states: States) -> Tensor:
        """From the states after the last visit to the final norm's inputs [tokens, hidden]."""
        outputs = (self._reference.output(_moved(state, self.device)).cpu() for state in states)
        return torch.cat(list(outputs)).flatten(0, 1)

    def logits(self, state: Tensor) -> Tensor:
        """From rows of `outputs`. The result is on the device."""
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

    def _fill(self, module: nn.Module, prefix: str, read: Reader) -> None:
        tensors = {
            name: read(prefix + name, empty.shape).to(self.device).to(torch.float32, copy=True)
            for name, empty in module.state_dict().items()
        }
        module.load_state_dict(tensors, assign=True)
        module.eval().requires_grad_(False)

    def _fill_shell(self) -> None:
        shell, model = self._shell, self._shell.model
        for child, module in model.named_children():
            if module is model.layers:
                continue
            for name, empty in list(module.named_parameters(recurse=False)):
                tensor = self._read(self._names.prefix(child) + name, empty.shape)
                setattr(module, name, nn.Parameter(tensor, requires_grad=False))
            _compute_buffers(shell, module)
        # As in transformers, a stored head wins over `tie_word_embeddings`.
        is_tied = self.architecture.ties_head and self._names.head not in self.source
        name = self._names.embedding if is_tied else self._names.head
        shell.lm_head = _Head(self._read(name, shell.lm_head.weight.shape), self.device)

    def _read(self, name: str, shape: torch.Size) -> Tensor:
        self.tensor_names.add(name)
        return read_checked(self.source, name, shape)


def _moved(tensors: Any, device: torch.device | str) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), tensors)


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
