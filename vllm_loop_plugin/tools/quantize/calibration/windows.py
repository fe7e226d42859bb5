"""Tokenizes the documents, and cuts them into windows of equal length."""

import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerFast

from vllm_loop_plugin.base.validation import one_line
from vllm_loop_plugin.checkpoint.reader import Checkpoint
from vllm_loop_plugin.tools.text.chats import Document, render
from vllm_loop_plugin.tools.text.tokens import refuse_unknown_tokens

WINDOW, MIN_TOKENS, MAX_TOKENS = 512, 256, 65536
_PIECE_CHARACTERS = 8192


def load_tokenizer(folder: Path, config: PreTrainedConfig) -> Any:
    """Loads the tokenizer without remote code, from `tokenizer.json` if its class is custom."""
    loader = PreTrainedTokenizerFast if tokenizer_needs_code(folder, config) else AutoTokenizer
    remedy = "Add the model's tokenizer.json and tokenizer_config.json."
    try:
        tokenizer = loader.from_pretrained(folder, config=config, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises no narrower class
        cause = one_line(error, 200)
        raise ValueError(
            f"{folder} has no tokenizer that can be read ({cause}). {remedy}"
        ) from None
    # Without its files, a tokenizer may still load, knowing only the special tokens.
    if not set(tokenizer.encode("text")) - set(tokenizer.all_special_ids):
        raise ValueError(f"{folder} has no tokenizer that can be read. {remedy}")
    return tokenizer


def tokenizer_needs_code(folder: Path, config: PreTrainedConfig) -> bool:
    """Whether transformers, and so vLLM, loads it only with `--trust-remote-code`."""
    if "auto_map" not in Checkpoint(str(folder)).json("tokenizer_config.json"):
        return False
    try:
        AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    except Exception as error:
        return "trust_remote_code" in str(error)
    return False


def _pieces(documents: Sequence[Document]) -> Iterator[Document]:
    for document in documents:
        if isinstance(document, str):
            starts = range(0, len(document), _PIECE_CHARACTERS)
            yield from (document[start : start + _PIECE_CHARACTERS] for start in starts)
        elif document.messages:
            yield document


def make_windows(documents: Sequence[Document], tokenizer: Any, config: PreTrainedConfig) -> Tensor:
    """Returns token ids [windows, tokens]. A long text is sampled down to MAX_TOKENS."""
    pieces = list(_pieces(documents))
    random.Random(0).shuffle(pieces)
    tokens: list[int] = []
    for piece in pieces:
        text = render(piece, tokenizer)[: 4 * _PIECE_CHARACTERS]
        # JSON can encode a lone surrogate, which tokenizers reject.
        text = text.encode(errors="replace").decode()
        tokens += tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if len(tokens) >= MAX_TOKENS:
            break
    if len(tokens) < MIN_TOKENS:
        raise ValueError(
            f"The calibration text has {len(tokens)} tokens, and at least {MIN_TOKENS} are "
            f"needed. Give more (up to {MAX_TOKENS} are used), or leave out --calibration."
        )
    refuse_unknown_tokens(tokens, config.vocab_size)
    # Start each window with BOS if the tokenizer adds it: such models degrade without it.
    bos = [t for t in tokenizer.encode("text")[:1] if t == tokenizer.bos_token_id]
    longest = min(WINDOW, config.max_position_embeddings) - len(bos)
    tokens = tokens[: MAX_TOKENS // (longest + len(bos)) * longest]
    count = -(-len(tokens) // longest)
    length = len(tokens) // count
    return torch.tensor([bos + tokens[i * length : (i + 1) * length] for i in range(count)])
