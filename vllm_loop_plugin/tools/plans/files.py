"""Loads a plan's JSON or YAML, within limits that keep a wrong file from taking long."""

import json
import re
from pathlib import Path

import yaml

from vllm_loop_plugin.base.validation import one_line

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000  # of a YAML, with each alias written out
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_FENCED = re.compile(rb"^```[^`\n]*\n(.*?)^```", re.MULTILINE | re.DOTALL)


def load_file(path: Path) -> object:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        remedy = "Name a YAML or JSON file."
        raise ValueError(f"it cannot be read ({error.strerror}). {remedy}") from None
    if len(content) > MAX_BYTES:
        raise ValueError(f"it is over {MAX_BYTES >> 20} MiB. Name a file that holds only the plan.")
    content = _without_markdown(content)
    try:
        return load_json(content)
    except ValueError:
        if path.suffix.lower() == ".json":
            raise
    return _load_yaml(content)


def _without_markdown(content: bytes) -> bytes:
    """Merges are published in a model card, and copied from it with their code fence."""
    blocks = _FENCED.findall(content)
    plans = [block for block in blocks if re.search(rb"merge_method|slices|eval_count", block)]
    if blocks and len(plans) != 1:
        raise ValueError(f"{len(plans)} of its code blocks hold a plan. Name a file with one plan.")
    return plans[0] if plans else content


def load_json(content: bytes | str) -> object:
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON ({one_line(error, 200)}). Correct it.") from None


def _load_yaml(content: bytes) -> object:
    try:
        _check_size(content)
        documents = [each for each in yaml.load_all(content, _LOADER) if each is not None]
    except yaml.reader.ReaderError as error:
        cause = f"{error.reason} at position {error.position}"
        raise ValueError(f"it is not UTF-8 text ({cause}). Save it as UTF-8.") from None
    except (yaml.YAMLError, RecursionError) as error:
        cause = one_line(error, 300).replace(' in "<byte string>",', " at")
        remedy = "Correct it. YAML takes no tabs or non-breaking spaces in place of spaces."
        raise ValueError(f"it is not YAML ({cause}). {remedy}") from None
    if len(documents) != 1:
        cause = f"it holds {len(documents)} YAML documents" if documents else "it is empty"
        raise ValueError(f"{cause}. Name a file with one plan.")
    return documents[0]


def _check_size(content: bytes) -> None:
    """Counts before anything is built, since a few aliases can stand for billions of values."""
    count = 0
    sizes: dict[str | None, int] = {}  # by anchor
    opened: list[tuple[str | None, int]] = []  # each open list or mapping, and the count before it
    for event in yaml.parse(content, _LOADER):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
        if isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = count - before
        else:
            count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > MAX_DEPTH:
            raise ValueError(f"it is nested over {MAX_DEPTH} deep. Keep only the plan in it.")
        if count > MAX_VALUES:
            raise ValueError(
                f"it has over {MAX_VALUES:,} values, counting those that aliases repeat. Keep "
                "only the plan in it."
            )
