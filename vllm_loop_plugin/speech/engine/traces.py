"""For debugging: the hidden states and logits of the requests that ask for them."""

from collections import defaultdict

import safetensors.torch
import torch


class Traces:
    def __init__(self) -> None:
        # trace name -> tensor name -> position -> row. Rows recomputed after preemption overwrite.
        self._rows: dict[str, dict[str, dict[int, torch.Tensor]]] = {}

    def record(self, trace: str, tensor: str, start: int, rows: torch.Tensor) -> None:
        tensors = self._rows.setdefault(trace, defaultdict(dict))
        tensors[tensor].update(enumerate(rows.to("cpu", copy=True), start))

    def take(self, trace: str) -> bytes:
        """Removes a trace and returns it as safetensors bytes, which `collective_rpc` can carry."""
        tensors = self._rows.pop(trace, {})
        return safetensors.torch.save(
            {name: torch.stack([rows[n] for n in sorted(rows)]) for name, rows in tensors.items()}
        )
