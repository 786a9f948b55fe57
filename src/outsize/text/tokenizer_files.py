"""Loads a tokenizer from the files that a model ships."""

import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from outsize.errors import ModelError, brief
from outsize.system.collecting import without_collecting
from outsize.system.files import has_byte_order_mark, read_json, read_text
from outsize.system.memo import Memo
from outsize.text import byte_ranks

_USUAL = {"tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt"}
_RANKED = {"tekken.json": byte_ranks.from_tekken, "tiktoken.model": byte_ranks.from_tiktoken}
_SETTINGS = "tokenizer_config.json"


def load_tokenizer(folder: Path, files: Sequence[Path], cache: Path | None) -> Any:
    """Loads the files as one of the fast tokenizers of `transformers`."""
    with without_collecting():
        import transformers

    named = {str(path.relative_to(folder)): path for path in files}
    if not (_USUAL | _RANKED.keys()) & named.keys():
        raise ModelError(f"{folder} has no tokenizer. Copy the model's tokenizer files into it.")
    try:
        with without_collecting(), _as_transformers_reads(folder, named) as clean:
            known = (memo := _class_memo(cache, files)).recall()
            usual = "AutoTokenizer" if _USUAL & named.keys() else "PreTrainedTokenizerFast"
            kind = getattr(transformers, known or usual)
            # The model's config limits a length, so whatever these files say is passed over.
            backend = kind.from_pretrained(clean, trust_remote_code=False, model_max_length=None)
            _ = backend.backend_tokenizer  # Only the fast kind has one.
    except ModelError:
        raise
    except Exception as error:  # Its loaders raise many unrelated types.
        for path in files if isinstance(error, ValueError) else ():
            if path.suffix == ".json":
                read_json(path)  # It names the file, if that is the fault.
        raise ModelError(f"Cannot load the tokenizer in {folder}: {brief(error)}.") from error
    if not known and hasattr(transformers, name := type(backend).__name__):
        memo.keep(name)
    if not backend.chat_template and "chat_template.json" in named:
        backend.chat_template = _processors_template(named["chat_template.json"])
    return backend


def _class_memo(cache: Path | None, files: Sequence[Path]) -> Memo:
    """The class that last loaded these very files."""
    return Memo(cache, [[str(p), p.stat().st_size, p.stat().st_ctime_ns] for p in files])


def _processors_template(path: Path) -> str:
    """Multimodal models keep it there, where `transformers` looks only for their processor."""
    if not isinstance(template := read_json(path).get("chat_template"), str):
        raise ModelError(f"{path} must hold a chat_template, as text. Mend or fetch it again.")
    return template


@contextmanager
def _as_transformers_reads(folder: Path, files: Mapping[str, Path]) -> Iterator[Path]:
    """It rejects a byte order mark in JSON, and renders one in a template. Given `tekken.json`, it
    may choose a tokenizer that is not of the fast kind."""
    ranked = [name for name in _RANKED if name in files]
    marked = {path for path in files.values() if has_byte_order_mark(path)}
    if not (marked or ranked):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        for name in files.keys() - _RANKED.keys():
            (copy := Path(scratch, name)).parent.mkdir(exist_ok=True)
            if files[name] in marked:
                copy.write_bytes(read_text(files[name]).encode())
            else:
                copy.symlink_to(files[name].absolute())
        if not _USUAL & files.keys():
            _convert(files[ranked[0]], Path(scratch))
        yield Path(scratch)


def _convert(path: Path, into: Path) -> None:
    given = read_json(into / _SETTINGS) if (into / _SETTINGS).exists() else {}
    tokenizer, settings = _RANKED[path.name](path, given)
    tokenizer.save(str(into / "tokenizer.json"), pretty=False)
    for name in "config.json", _SETTINGS:  # They may name other classes, or the model's own code.
        (into / name).unlink(missing_ok=True)
    kept = {key: x for key, x in settings.items() if key not in ("auto_map", "tokenizer_class")}
    (into / _SETTINGS).write_text(json.dumps(kept))
