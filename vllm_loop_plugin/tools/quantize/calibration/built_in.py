"""The texts that come with the package."""

from importlib.resources import files

from vllm_loop_plugin.tools.text.chats import Chat, Document


def built_in(name: str) -> list[Document]:
    """In these files a line of `%%` ends a document, and one of `==` ends a turn of a chat."""
    text = (files(__package__) / "texts" / f"{name}.txt").read_text(encoding="utf-8")
    documents = (part.split("\n==\n") for part in text.strip().split("\n%%\n"))
    return [turns[0] if len(turns) == 1 else _dialogue(turns) for turns in documents]


def _dialogue(turns: list[str]) -> Chat:
    return Chat([{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(turns)])
