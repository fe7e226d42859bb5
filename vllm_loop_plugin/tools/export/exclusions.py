"""Renumbers the layers that a quantizer's config names, as in its list of exclusions."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from vllm_loop_plugin.tools.export.skeleton import CannotExpandError

_REGEXES = ("re:", "-:", "+:")  # what starts one in compressed-tensors and in GPTQModel
_OPENING = re.compile(r"^(re:|[-+]:)?[\^.*]*")
_WRAPPERS = re.compile(r"^((model|language_model)\.)*")
# A number, or a regular expression that matches only numbers.
_NUMBERS = r"(?:\d|\\d|\[[\d,-]+\]|\((?:\?:)?(?:[\d|\[\],?+-]|\\d)+\)|\{[\d,]+\}|[?+])+"


class Renumbering:
    def __init__(
        self, prefixes: Collection[str], copies: Mapping[int, list[int]], others: Collection[str]
    ) -> None:
        """`prefixes` precede a layer's number. `others` are the tensors outside the layers."""
        self._prefixes, self._copies, self._others = prefixes, copies, others
        lists = "|".join({re.escape(prefix.split(".")[-2]) for prefix in prefixes})
        self._entry = re.compile(rf"(.*?(?<![a-z_])(?:{lists})\\?\.)({_NUMBERS})?(.*)")

    def __call__(self, content: Any) -> Any:
        """Layers are named by the items of lists and by the keys of objects, at any depth."""
        if isinstance(content, dict):
            return {new: self(v) for key, v in content.items() for new in self._entries(key)}
        if isinstance(content, list):
            items = (self._entries(v) if isinstance(v, str) else [self(v)] for v in content)
            return [new for each in items for new in each]
        return content

    def _entries(self, entry: str) -> list[str]:
        match = self._entry.fullmatch(entry)
        path = _OPENING.sub("", match[1]).replace("\\", "") if match else ""
        if not (match and self._is_the_decoder(path)):
            return [entry]
        head, numbers, tail = match.groups()
        unclear = CannotExpandError(f"it cannot tell which layers the quantizer's {entry!r} names")
        if self._entry.fullmatch(tail) or re.match(r"[^.]*\d", tail):
            raise unclear
        if not numbers:
            return [entry]
        try:
            named = [layer for layer in self._copies if re.fullmatch(numbers, str(layer))]
        except re.error:
            raise unclear from None
        new = sorted(copy for layer in named for copy in self._copies[layer])
        count = sum(map(len, self._copies.values()))
        if new == [copy for copy in range(count) if re.fullmatch(numbers, str(copy))]:
            return [entry]
        # With no plain dot after the number, some readers take layer 1 for layers 10 to 19 too.
        has_end = re.match(r"\\\.|\$|\.[a-z]" if head.startswith(_REGEXES) else r"\\?\.|\$", tail)
        starts_another = any(0 < 10 * n < max(len(self._copies), count) for n in (*named, *new))
        is_also_a_tower = any(f".{path}" in f".{name}" for name in self._others)
        if (starts_another and not has_end) or is_also_a_tower:
            raise unclear
        return [f"{head}{copy}{tail}" for copy in new]

    def _is_the_decoder(self, path: str) -> bool:
        bare = _WRAPPERS.sub("", path)
        return any(one.endswith(path) or _WRAPPERS.sub("", one) == bare for one in self._prefixes)
