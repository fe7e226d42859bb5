"""Cuts a long text into parts, at the places where a speaker would pause."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence

_CLOSERS = r"""["'\u201d\u2019\u00bb)\]\u300d\u300f\uff09*_]*"""  # quotes, brackets, emphasis
# A full stop after "J", "Dr", "Mrs", "Prof" or "e.g" may not end a sentence. Missing a real
# sentence end does no harm: the text is split at an earlier one.
_FULL_STOP = r"(?<!\b[A-Z])(?<!\b[A-Z][a-z])(?<!\bMrs)(?<!\bProf)(?<!\.[a-z])\."
# Chinese and Japanese put no space after punctuation.
_SENTENCE_END = (
    rf"(?:{_FULL_STOP}|[!?\u2026\u061f\u06d4\u0964]){_CLOSERS}(?=\s)"
    rf"|[\u3002\uff01\uff1f]+{_CLOSERS}"
    r"|(?=\n\r?\n)"
)
_CLAUSE_END = rf"[,;:\u060c\u2013\u2014]{_CLOSERS}(?=\s)|[\u3001\uff0c\uff1a\uff1b]"
# A part may end where a match ends. The patterns are in order of preference.
_PAUSES = [re.compile(kind) for kind in (_SENTENCE_END, r"(?=\n)", _CLAUSE_END, r"(?=\s)")]


def split_text(text: str, token_starts: Sequence[int], max_tokens: int) -> list[str]:
    """Splits `text` into parts of up to `max_tokens`, dropping only the white space between them.

    `token_starts` is the index in `text` of each token's first character. A sentence that is too
    long for one part is cut at a line's end, a comma or a space, or else between two tokens.
    """
    pauses = [[match.end() for match in kind.finditer(text)] for kind in _PAUSES]
    parts, start = [], 0
    while (first_left_out := bisect_left(token_starts, start) + max_tokens) < len(token_starts):
        limit = max(token_starts[first_left_out], start + 1)
        # For each kind of pause, find the last one that keeps the part within the limit.
        last = (ends[count - 1] for ends in pauses if (count := bisect_right(ends, limit)))
        end = next((end for end in last if end > start), limit)
        parts.append(text[start:end].strip())
        start = end
    return [part for part in [*parts, text[start:].strip()] if part]
