"""Which of a folder's files hold a split, and what LLaMA-Factory's index says of their columns."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from outsize.errors import InputError, ModelError
from outsize.reporting.progress import log
from outsize.system.files import read_json
from outsize.training.data.cells import column_key
from outsize.training.data.text_files import Rows
from outsize.training.run_folder import RUN_FILE

INDEX_FILE = "dataset_info.json"
MAX_FILES = 100_000
# The words by which `datasets` knows a split in the name of a file or folder.
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}.*")
_NOT_DATA = re.compile(
    r"(\.|__|~\$).*|(config|state|dataset_infos?|dataset_dict)\.json|cache-\w+\.arrow"
)
_FACTORY_ROLES = {"prompt": "instruction", "query": "input", "response": "output"}
_NEEDED = ("instruction", "output", "messages", "conversations", "text")
_FACTORY_TAGS = {
    "user_tag": "human",
    "assistant_tag": "gpt",
    "observation_tag": "observation",
    "function_tag": "function_call",
    "system_tag": "system",
}


def kind_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def split_files(folder: Path, split: str | None, kinds: Collection[str]) -> list[Path]:
    """A split's files. The default is `train`, or else no split, or else the only one."""
    found: list[Path] = []
    for path in folder.rglob("*"):
        parts = path.relative_to(folder).parts
        if kind_of(path) in kinds and path.is_file() and not any(map(_NOT_DATA.fullmatch, parts)):
            found.append(path)
        if len(found) > MAX_FILES:
            raise InputError(f"{folder} has over {MAX_FILES:,} data files. Name a smaller folder.")
    runs = {record.parent for record in folder.rglob(RUN_FILE)}  # --out may be in this folder.
    found = [path for path in found if runs.isdisjoint(path.parents)]
    found = [path for path in found if kind_of(path) != ".txt"] or found  # Those may be notes.
    if not found:
        raise InputError(f"{folder} holds no file of these kinds: {', '.join(kinds)}.")
    splits = defaultdict[str, list[Path]](list)
    for path in sorted(found, key=str):
        splits[_split_of(path.relative_to(folder))].append(path)
    wanted = [split] if split else ["train", "", *[*splits] * (len(splits) == 1)]
    wanted += [""] * (split == "train")
    if (name := next((name for name in wanted if name in splits), None)) is None:
        raise InputError(
            f"{folder} cannot be read as a data set with the split {split or 'train'}. Name one of "
            f"{', '.join(each or 'train' for each in splits)}, like {folder}::SPLIT."
        )
    if not split and (others := set(found) - set(splits[name])):
        more = f" and {len(others) - 1:,} more" * (len(others) > 1)
        log.warning("Left out, as not of the split %s: %s%s.", name or "train", min(others), more)
    return splits[name]


def _split_of(relative: Path) -> str:
    """From the outermost name that has one. `save_to_disk` names a folder for any split."""
    shard = _SHARD.fullmatch(relative.name)
    if shard and shard[1] == "data" and relative.suffix == ".arrow":
        return relative.parent.name
    if shard and relative.parent.name == "data":
        return shard[1]
    words = re.split(r"[-._ 0-9/]+", relative.as_posix())
    return next((_SPLITS[word] for word in words if word in _SPLITS), "")


def factory_entry(folder: Path, name: str | None) -> dict[str, Any] | None:
    """The data set of that name, or the only one, in a folder with LLaMA-Factory's index."""
    if not (folder / INDEX_FILE).is_file():
        return None
    try:
        index = read_json(folder / INDEX_FILE)
    except ModelError as error:
        raise InputError(str(error)) from error
    local = {
        key: entry
        for key, entry in index.items()
        if isinstance(entry, dict) and isinstance(entry.get("file_name"), str)
    }
    if not local:
        return None
    if name is None and len(local) == 1:
        (name,) = local
    if name not in local:
        raise InputError(
            f"{folder / INDEX_FILE} describes {', '.join(list(local)[:20])}. Name each that you "
            f"want, like {folder}:{next(iter(local))}."
        )
    entry = local[name]
    names = [entry.get(part, {}) for part in ("columns", "tags")]
    if not all(
        isinstance(x, dict) and all(isinstance(y, str | None) for y in x.values()) for x in names
    ):
        raise InputError(f"{folder / INDEX_FILE}: the columns and tags of {name} must be names.")
    if "num_samples" in entry:
        log.warning("All of %s is read: its num_samples is not applied.", name)
    return entry


def as_described(rows: Rows, entry: Mapping[str, Any]) -> Rows:
    """The rows with the usual names, in place of those that the index gives."""
    columns, tags = entry.get("columns", {}), entry.get("tags", {})
    is_alpaca = entry.get("formatting", "alpaca") == "alpaca"
    roles = {_FACTORY_ROLES.get(r, r): column_key(name) for r, name in columns.items() if name}
    if is_alpaca and roles.keys() == {"instruction"}:  # For pre-training.
        roles = {"text": roles["instruction"]}
    # Where the index names any column, LLaMA-Factory reads no others.
    unused = {*roles.values(), *_NEEDED, "input", "history", "system", "tools"} if roles else ()
    fields = {tags.get("role_tag", "from"): "from", tags.get("content_tag", "value"): "value"}
    speakers = {tags[tag]: usual for tag, usual in _FACTORY_TAGS.items() if tag in tags}

    def message(given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        renamed = {fields.get(field, field): value for field, value in given.items()}
        return renamed | {"from": speakers.get(str(renamed.get("from")), renamed.get("from"))}

    for place, row in rows:
        if isinstance(row, dict):
            cells = {column_key(name): value for name, value in row.items()}
            if missing := [roles[r] for r in _NEEDED if r in roles and roles[r] not in cells]:
                raise InputError(
                    f"{place}: there is no column {missing[0]}, which {INDEX_FILE} names."
                )
            named = {role: cells[name] for role, name in roles.items() if name in cells}
            row = type(row)({k: v for k, v in row.items() if column_key(k) not in unused} | named)
            for role in row.keys() & {"messages", "conversations", "chosen", "rejected"}:
                cell = row[role]
                row[role] = list(map(message, cell)) if isinstance(cell, list) else message(cell)
        yield place, row
