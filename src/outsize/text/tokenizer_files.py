"""Loads a tokenizer from the files that a model ships."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from outsize.collecting import without_collecting
from outsize.errors import ModelError, brief
from outsize.files import has_byte_order_mark, read_text
from outsize.memo import Memo


def load_tokenizer(folder: Path, files: Sequence[Path], cache: Path | None) -> Any:
    """One of the fast tokenizers of `transformers`."""
    with without_collecting():
        import transformers

    if not {"tokenizer.json", "tokenizer.model", "vocab.json"} & {path.name for path in files}:
        raise ModelError(f"{folder} has no tokenizer. Copy the model's tokenizer files into it.")
    with _as_plain_utf8(folder, files) as clean, without_collecting():
        try:
            known = (memo := _class_memo(cache, files)).recall()
            kind = getattr(transformers, known or "AutoTokenizer")
            backend = kind.from_pretrained(clean, trust_remote_code=False)
            _ = backend.backend_tokenizer  # Only the fast kind has one.
        except Exception as error:  # Its loaders raise many unrelated types.
            raise ModelError(f"Cannot load the tokenizer in {folder}: {brief(error)}.") from error
    if not known and hasattr(transformers, name := type(backend).__name__):
        memo.keep(name)
    return backend


def _class_memo(cache: Path | None, files: Sequence[Path]) -> Memo:
    """The class that last loaded these very files."""
    return Memo(cache, [[str(p), p.stat().st_size, p.stat().st_ctime_ns] for p in files])


@contextmanager
def _as_plain_utf8(folder: Path, files: Sequence[Path]) -> Iterator[Path]:
    """`transformers` rejects a byte order mark in JSON, and renders one in a template."""
    marked = {path for path in files if has_byte_order_mark(path)}
    if not marked:
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        for path in files:
            copy = scratch / path.relative_to(folder)
            copy.parent.mkdir(exist_ok=True)
            if path in marked:
                copy.write_bytes(read_text(path).encode())
            else:
                copy.symlink_to(path)
        yield Path(scratch)
