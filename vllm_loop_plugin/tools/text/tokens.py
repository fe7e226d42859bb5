"""Checks a text's tokens before a model reads them."""

from collections.abc import Iterable


def refuse_unknown_tokens(tokens: Iterable[int], vocab_size: int) -> None:
    if (highest := max(tokens)) >= vocab_size:
        raise ValueError(
            f"The tokenizer gives token {highest}, but the model has only {vocab_size}. Use the "
            "model's own tokenizer files."
        )
