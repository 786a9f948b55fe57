"""Answers that are slow to work out: what `transformers` made of a model's small files, which takes
seconds of imports, and the checksums of a checkpoint."""

import json
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import xxhash

from outsize.errors import ModelError
from outsize.system.files import read_json, write_atomically

VERSION = 1


class Memo:
    """The answer to one `question`, in the `cache`. One that is damaged is unknown."""

    def __init__(self, cache: Path | None, question: object) -> None:
        name = _digest([VERSION, version("transformers"), question])
        self._path = cache and cache / "answers" / f"{name}.json"

    def recall(self) -> Any:
        with suppress(ModelError):
            stored = read_json(self._path) if self._path else {}
            if stored.get("checksum") == _digest(stored.get("answer")):
                return stored["answer"]
        return None

    def keep(self, answer: object) -> None:
        """Only in a cache that is there, so that a command that is refused leaves nothing."""
        if self._path:
            stored = {"version": VERSION, "checksum": _digest(answer), "answer": answer}
            with suppress(OSError):
                self._path.parent.mkdir(exist_ok=True)
                write_atomically(self._path, json.dumps(stored).encode())


def _digest(content: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())
