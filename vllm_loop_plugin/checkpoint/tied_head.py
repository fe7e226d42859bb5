"""Lets the stored tensors decide whether the LM head is tied, as transformers does.

vLLM looks only for an unquantized head in safetensors, and fails if the embedding is not stored.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from vllm_loop_plugin.base.compat import ModelConfig
from vllm_loop_plugin.checkpoint.diagnose import MISMATCH_REMEDY
from vllm_loop_plugin.checkpoint.headers import PLAIN_DTYPES, Weights
from vllm_loop_plugin.checkpoint.reader import Checkpoint

# Mistral's own files call it `output`.
_HEAD = re.compile(r"(?!mtp\.)((.*\.)?lm_head|output)\.(weight|qweight|weight_packed)")
_UNTIE = """Pass --hf-overrides '{"tie_word_embeddings": false}'."""


def ties_head(hf_config: Any) -> bool:
    configs = (hf_config, hf_config.get_text_config())
    return any(getattr(config, "tie_word_embeddings", False) for config in configs)


def claims_a_tie(model_config: ModelConfig) -> bool:
    return ties_head(model_config.hf_config) or model_config.word_embeddings_untied_by_checkpoint


def untie_stored_head(model_config: ModelConfig) -> None:
    """Makes vLLM build a stored LM head as its own layer, and tie it again if it is a copy."""
    stored = Checkpoint.of(model_config)
    if not claims_a_tie(model_config):
        return
    try:
        names = stored.tensor_names()
    except ValueError:
        return  # The load will fail on a damaged file, and `--load-format dummy` reads none.
    if any(map(_HEAD.fullmatch, names)):
        model_config.word_embeddings_untied_by_checkpoint = True
        for config in (model_config.hf_config, model_config.hf_config.get_text_config()):
            config.tie_word_embeddings = False


class StoredHead:
    """Handles what only the load reveals: a head in a .bin on the Hub, or one with no embedding."""

    def __init__(self, model: nn.Module, model_config: ModelConfig) -> None:
        from vllm.distributed import get_pp_group
        from vllm.model_executor.layers import vocab_parallel_embedding as layers

        tables = [m for m in model.modules() if isinstance(m, layers.VocabParallelEmbedding)]
        plain = [table for table in tables if hasattr(table, "weight")]
        self._head = next((t for t in tables if isinstance(t, layers.ParallelLMHead)), None)
        self._embedding = next((t for t in plain if not isinstance(t, layers.ParallelLMHead)), None)
        self._is_claimed = claims_a_tie(model_config)
        self._was_untied = model_config.word_embeddings_untied_by_checkpoint
        self._needs_head = model_config.runner_type == "generate" and get_pp_group().is_last_rank
        self._stored: Tensor | None = None
        self.is_the_embedding = False

    def _is_shared(self) -> bool:
        weight = getattr(self._head, "weight", None)
        return self._embedding is not None and weight is self._embedding.weight

    def watch(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            if self._is_claimed and self._embedding is not None and _HEAD.fullmatch(name):
                if tensor.dtype in PLAIN_DTYPES:
                    self._check_shape(name, tensor, self._embedding)
                    # A streamer reuses its buffers. A dry run's tensors have no values to copy.
                    self._stored = tensor if tensor.is_meta else tensor.to("cpu", copy=True)
                elif not self._was_untied:
                    raise ValueError(
                        f"The config ties the head to the embedding, but {name} is quantized. "
                        + _UNTIE
                    )
                if self._is_shared():
                    continue
            yield name, tensor

    @staticmethod
    def _check_shape(name: str, tensor: Tensor, table: Any) -> None:
        expected = [table.org_vocab_size, table.embedding_dim]
        if list(tensor.shape) != expected:
            raise ValueError(
                f"Tensor {name} has shape {list(tensor.shape)}, but the config needs {expected}. "
                + MISMATCH_REMEDY
            )

    def settle(self, has_arrived: Callable[[Tensor], bool]) -> Tensor | None:
        """Call it after all weights passed `watch`. Returns the embedding if the head filled it."""
        stored, self._stored = self._stored, None
        if stored is None or self._embedding is None:
            return None
        table = self._embedding.weight
        if not has_arrived(table):
            table.weight_loader(table, stored)
            self.is_the_embedding = True
            return table
        is_tied = self._head is None or self._is_shared()
        if self._needs_head and is_tied and not self.is_the_embedding:  # an update keeps the tie
            self._untie_if_different(table, stored)
        return None

    def _untie_if_different(self, table: Any, stored: Tensor) -> None:
        own = nn.Parameter(torch.empty_like(table), requires_grad=False)
        vars(own).update(vars(table))
        table.weight_loader(own, stored)
        if torch.equal(own, table):
            return
        if self._head is None:
            raise ValueError(
                "The checkpoint's lm_head differs from its embedding, to which the config ties "
                f"it. {_UNTIE}"
            )
        self._head.weight = own
