"""Turns documents into sequences of tokens, and marks the tokens that are scored."""

import random
from bisect import bisect_left, bisect_right
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

from vllm_loop_plugin.tools.text.chats import Chat, Document, render

MIN_SCORED, MAX_TOKENS, MAX_MESSAGES = 8, 131_072, 512
_LONGEST_TOKEN = 16  # in characters, on average: it bounds how much of a text is tokenized
_BLANK = "\ue000"  # a private-use character, with which no message starts or ends


class Window(NamedTuple):
    tokens: list[int]
    scored: list[int]  # positions, each predicted from all tokens before it


def make_windows(
    documents: Sequence[Document], tokenizer: Any, length: int, sample_size: int | None = None
) -> list[Window]:
    """Without a `sample_size`, a text of more than `MAX_TOKENS` is refused."""
    documents, room = list(documents), sample_size or MAX_TOKENS
    if sample_size:
        random.Random(0).shuffle(documents)
    has_replies = any(_replies(each) for each in documents if isinstance(each, Chat))
    windows: list[Window] = []
    for document in documents:
        for tokens, scored in _windows_of(document, tokenizer, length, sample_size, has_replies):
            if len(tokens) > room and not sample_size:
                raise _too_long()
            if kept := [position for position in scored if position < room]:
                windows.append(Window(tokens[:room], kept))
            room -= len(tokens)
            if room <= 0 and sample_size:
                return _enough(windows, "Raise --max-tokens, which counts prompts too")
    return _enough(windows, "Give more: a thousand tell most plans apart")


def _too_long() -> ValueError:
    return ValueError(
        f"The text has more than {MAX_TOKENS:,} tokens. Score a part of it, as with "
        "--max-tokens 16384."
    )


def _enough(windows: list[Window], remedy: str) -> list[Window]:
    if (count := sum(len(window.scored) for window in windows)) < MIN_SCORED:
        raise ValueError(
            f"The text has {count} tokens to score, and at least {MIN_SCORED} are needed. {remedy}."
        )
    return windows


def _replies(chat: Chat) -> list[int]:
    """The places of the assistant's messages that are neither empty nor part of the prompt."""
    return [
        place
        for place, message in enumerate(chat.messages)
        if place >= chat.examples
        and message["role"] == "assistant"
        and (message["content"].strip() or len(message) > 2)
    ]


def _windows_of(
    document: Document, tokenizer: Any, length: int, sample_size: int | None, has_replies: bool
) -> Iterator[Window]:
    if isinstance(document, str):
        text, spans = document, [(0, len(document))]
    elif len(document.messages) > MAX_MESSAGES:
        raise ValueError(f"A chat has more than {MAX_MESSAGES} messages. Split it, or remove it.")
    else:
        # If no chat has a reply, the text is a list of prompts, and those are scored.
        places = _replies(document) if has_replies else range(len(document.messages))
        text = render(document, tokenizer) if places else ""
        spans = [_span_of(place, document, text, tokenizer) for place in places]
    spans = sorted((start, end) for start, end in spans if start < end)
    if not spans:
        return
    characters = _LONGEST_TOKEN * (sample_size or MAX_TOKENS)
    if len(text) > characters and not sample_size:
        raise _too_long()
    has_template = isinstance(document, Chat) and bool(tokenizer.chat_template)

    # JSON can encode a lone surrogate, which tokenizers reject.
    text = text[: min(spans[-1][1], characters)].encode(errors="replace").decode()
    options = {"add_special_tokens": not has_template, "verbose": False}
    if isinstance(document, str):
        tokens = tokenizer.encode(text, **options)
        scored: Container[int] = range(len(tokens))
    else:
        tokens, scored = _encode_spans(text, spans, tokenizer, options)
    # Each window starts with BOS if the first does: such models degrade without it.
    bos = [token for token in tokens[:1] if token == tokenizer.bos_token_id]
    step = length - len(bos)
    # A chat is cut from its end, so that its last reply has the most context.
    short = -(len(tokens) - len(bos)) % step if isinstance(document, Chat) else 0
    for start in range(len(bos) - short, len(tokens), step):
        part = range(max(start, len(bos)), min(start + step, len(tokens)))
        places = [n for n, place in enumerate(part, len(bos)) if n and place in scored]
        if places:
            yield Window(bos + tokens[part.start : part.stop], places)


def _encode_spans(
    text: str, spans: list[tuple[int, int]], tokenizer: Any, options: dict[str, bool]
) -> tuple[list[int], set[int]]:
    """The text's tokens, and the places of those that have a character in one of the spans."""
    if not getattr(tokenizer, "is_fast", False):
        raise ValueError(
            "This model's tokenizer does not say where its tokens lie in a text, so a completion "
            "cannot be told from its prompt. Give plain text, or a fast tokenizer with --tokenizer."
        )
    encoded = tokenizer(text, return_offsets_mapping=True, **options)
    starts, ends = zip(*spans, strict=True)
    offsets = enumerate(encoded["offset_mapping"])
    # A token overlaps a span if more spans start before its end than end before its start.
    inside = {n for n, (a, b) in offsets if bisect_left(starts, b) > bisect_right(ends, a)}
    return encoded["input_ids"], inside


def _span_of(place: int, chat: Chat, text: str, tokenizer: Any) -> tuple[int, int]:
    """A message's characters in a chat's `text`: those that change if the message is blanked."""
    messages = list(chat.messages)
    messages[place] = {"role": messages[place]["role"], "content": _BLANK}
    other = render(Chat(messages, chat.tools), tokenizer)
    return _in_common(text, other), len(text) - _in_common(text[::-1], other[::-1])


def _in_common(one: str, other: str) -> int:
    """How many characters the two have in common at their start."""
    return bisect_left(range(len(other)), True, key=lambda n: not one.startswith(other[: n + 1]))


def in_batches(windows: list[Window], max_tokens: int, max_windows: int) -> list[list[Window]]:
    batches: list[list[Window]] = []
    room = 0
    for window in windows:
        if len(window.tokens) > room or len(batches[-1]) == max_windows:
            batches.append([])
            room = max_tokens
        batches[-1].append(window)
        room -= len(window.tokens)
    return batches
