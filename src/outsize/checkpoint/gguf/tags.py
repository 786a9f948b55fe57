"""Chooses one of a repository's GGUF models by a tag, such as Q4_K_M."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from outsize.checkpoint.gguf.file import files_of
from outsize.errors import ModelError

DEFAULT_TAGS = "Q4_K_M", "Q8_0"  # As in llama.cpp.
# Image encoders, calibration data and draft heads lie beside the models.
_NOT_A_MODEL = re.compile(r"mmproj|imatrix|^(mtp|eagle3|dflash|dspark)-", re.IGNORECASE)
_TYPE = re.compile(
    r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d|B?F16|FP?32|FP16|MXFP4|NVFP4)(?:_[a-z0-9]+)*(?![a-z0-9])",
    re.IGNORECASE,
)


def first_files(names: Iterable[str]) -> list[str]:
    """The GGUF files among `names`, with a split model's first standing for all."""
    paths = (Path(name) for name in names if name.lower().endswith(".gguf"))
    return sorted({str(files_of(path)[0]) for path in paths})


def choose(repository: str, names: Iterable[str], tag: str | None) -> str:
    """The first file of the model that `tag` names."""
    files = first_files(names)
    models = [name for name in files if not _NOT_A_MODEL.search(Path(name).name)] or files
    if not files:
        raise ModelError(f"{repository} has no GGUF files. Leave out :{tag}.")
    if tag is None:
        found = next(filter(None, (_tagged(models, each) for each in DEFAULT_TAGS)), models)
    else:
        found = _named(files, tag) or _tagged(models, tag)
    if len(found) == 1:
        return found[0]
    fault = f"{'several' if found else 'no'} GGUF files" + (f" for {tag}" if tag else "")
    choices = _tags(models)
    listed = ", ".join(choices[name] for name in found or models)
    raise ModelError(f"{repository} has {fault}. After the colon, name one of: {listed}.")


def _named(files: Sequence[str], tag: str) -> list[str]:
    """By a file's own name, with or without its folder."""
    wanted = str(files_of(Path(tag))[0]).lower().removesuffix(".gguf") + ".gguf"
    by_path = [name for name in files if name.lower() == wanted]
    return by_path or [name for name in files if Path(name).name.lower() == wanted]


def _tagged(models: Sequence[str], tag: str) -> list[str]:
    """Q4_K_XL finds UD-Q4_K_XL, unless a file is plain Q4_K_XL. F16 never finds BF16."""
    within = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}[-./]", re.IGNORECASE)
    exact = [name for name in models if _type_of(name).lower() == tag.lower()]
    return exact or list(filter(within.search, models))


def _type_of(name: str) -> str:
    return str([name, *_TYPE.findall(name)][-1])


def _tags(models: Sequence[str]) -> dict[str, str]:
    """A tag for each that names it alone."""
    counts = Counter(_type_of(name).lower() for name in models)
    return {n: _type_of(n) if counts[_type_of(n).lower()] == 1 else n for n in models}
