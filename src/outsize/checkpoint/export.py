"""Writes Hugging Face folders a slab at a time. The file that makes one loadable, its
config, comes last."""

import json
import math
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from outsize.checkpoint import quantisation
from outsize.checkpoint.multimodal import (
    has_text_half,
    is_exported_whole,
    is_for_images,
    whole_name,
)
from outsize.checkpoint.naming import Naming
from outsize.checkpoint.namings import PLAIN, naming_of
from outsize.checkpoint.safetensors_file import TORCH_DTYPES, StoredTensor, read_header
from outsize.checkpoint.side_files import SideFiles, write_json
from outsize.checkpoint.source import SHARD_INDEX, SINGLE_SHARD, Source
from outsize.errors import InputError
from outsize.memory.stack import Stack
from outsize.memory.weight import Weight
from outsize.reporting.progress import bar
from outsize.system.files import atomic_file
from outsize.system.sizes import MIB, round_up

SHARD_BYTES = 5 * 10**9
_COPIED_BYTES = 4 * MIB  # At a time.
SAVE_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_STORED_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}
_FILE_SUFFIXES = {
    *(".gguf", ".ggml", ".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".pkl", ".onnx", ".npz"),
    *(".h5", ".llamafile", ".zip", ".tar", ".gz", ".tgz", ".json", ".jsonl", ".csv", ".txt"),
}

Rows = Callable[[Sequence[Weight]], Iterator[np.ndarray]]  # All their rows in fp32, in parts.


def check_out(out: Path) -> None:
    """Refuses a name that promises one file, since every result is a folder."""
    if (suffix := out.suffix.lower()) not in _FILE_SUFFIXES or out.exists():
        return
    mend = f"Name a folder, like --out {out.with_suffix('')}."
    if suffix == ".gguf":
        mend += f" Then `outsize export {out.with_suffix('')} --out {out}` makes the GGUF file."
    raise InputError(f"--out names a {suffix} file, but Outsize writes a folder. {mend}")


def export_bytes(weights: Sequence[Weight], dtype: torch.dtype) -> int:
    return dtype.itemsize * sum(weight.parameters for weight in weights)


def export_model(
    out: Path,
    source: Source,
    side_files: SideFiles,
    tensors: Mapping[str, Stack],
    rows: Rows,
    dtype: torch.dtype,
    buffers: Collection[Weight],
    untie: bool = False,
) -> None:
    """Under the names that the family's checkpoints have. `buffers` stay in fp32, as
    `transformers` keeps them. A multimodal model's other half is copied as it is. With `untie`,
    `tensors` have a head of its own, which the source lacks."""
    whole, config, copied = source.whole_config(), source.config(), _other_half(source)
    naming = naming_of(config)
    tensors = {naming.checkpoint_name(n): stack for n, stack in naming.regroup(tensors).items()}
    if is_exported_whole(whole, bool(copied)):
        config, tensors = whole, {whole_name(n, whole): stack for n, stack in tensors.items()}
    else:
        copied = []
    shards: list[dict[str, Stack]] = []
    total = room = 0
    for name, stack in tensors.items():
        if (size := export_bytes(stack.parts, dtype)) > room:
            shards.append({})
            room = SHARD_BYTES
        shards[-1][name] = stack
        total, room = total + size, room - size
    count = len(shards) + bool(copied)
    files = [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)]
    for stale in out.glob("model*.safetensors*"):  # Of an export that was cut short.
        stale.unlink()
    places: dict[str, str] = {}
    for file, shard in zip(files if count > 1 else [SINGLE_SHARD], shards, strict=False):
        write_tensors(out / file, shard, rows, dtype, {}, buffers, naming)
        places |= {piece: file for name in shard for piece in naming.pieces(name)}
    if copied:
        _copy_tensors(out / files[-1], copied)
        places |= {tensor.name: files[-1] for tensor in copied}
        total += sum(tensor.size for tensor in copied)
    if count > 1:
        write_json(out / SHARD_INDEX, {"metadata": {"total_size": total}, "weight_map": places})
    side_files.write(out)
    write_json(out / "config.json", _in_floats(_untied(config) if untie else config, dtype))


def _untied(config: dict[str, Any]) -> dict[str, Any]:
    half = {"text_config": _untied(config["text_config"])} if has_text_half(config) else {}
    return config | half | {"tie_word_embeddings": False}


def _in_floats(config: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    quantised = quantisation.CONFIG_KEY, quantisation.OLDER_KEY
    config = {key: value for key, value in config.items() if key not in quantised}
    for key in {"dtype", *config.keys() & {"torch_dtype"}}:
        config[key] = str(dtype).removeprefix("torch.")
    if has_text_half(config):
        config["text_config"] = _in_floats(config["text_config"], dtype)
    return config


def _other_half(source: Source) -> list[StoredTensor]:
    """A multimodal model's tensors for images and sound, if all are at hand and in floats."""
    if not has_text_half(source.whole_config()):
        return []
    index = source.index()
    shards = {SINGLE_SHARD} if index is None else {s for n, s in index.items() if is_for_images(n)}
    if not all((source.folder / shard).is_file() for shard in shards):
        return []
    headers = (read_header(source.folder / shard) for shard in sorted(shards))
    found = [tensor for header in headers for name, tensor in header.items() if is_for_images(name)]
    return found if all(tensor.own_format for tensor in found) else []


def write_tensors(
    path: Path,
    tensors: Mapping[str, Stack],
    rows: Rows,
    dtype: torch.dtype,
    metadata: Mapping[str, str],
    buffers: Collection[Weight] = (),
    naming: Naming = PLAIN,
) -> None:
    dtypes = {
        name: torch.int64 if s.integer else torch.float32 if s.parts[0] in buffers else dtype
        for name, s in tensors.items()
    }
    entries: dict[str, tuple[torch.dtype, Sequence[int]]] = {}
    for name, (shape, *_) in tensors.items():
        pieces = naming.pieces(name)
        entries |= dict.fromkeys(pieces, (dtypes[name], (shape[0] // len(pieces), *shape[1:])))
    header, size = _header(entries, metadata)
    with atomic_file(path) as file, bar(f"Writing {path.name}", size) as progress:
        file.write(header)
        chunks = rows([weight for stack in tensors.values() for weight in stack.parts])
        for name, stack in tensors.items():
            start = file.tell()
            file.write(np.array(stack.values, "<i8").data)
            for index, weight in enumerate(stack.parts):
                first = 0
                while first < weight.shape[0]:
                    chunk = torch.from_numpy(next(chunks))
                    chunk = (chunk - stack.shift if stack.shift else chunk).to(dtypes[name])
                    values = chunk.view(len(chunk), -1).view(torch.uint8).numpy()
                    if stack.runs:
                        _scatter(file, start, stack, index, first, values)
                    else:
                        file.write(values.data)
                    first += len(chunk)
                    progress.update(values.nbytes)
            file.seek(start + dtypes[name].itemsize * math.prod(stack.shape))
        assert next(chunks, None) is None  # Asking lets go of the last slab.
        file.truncate()  # The last tensor may end in padding.


def _copy_tensors(path: Path, tensors: Sequence[StoredTensor]) -> None:
    header, size = _header({x.name: (TORCH_DTYPES[x.dtype], x.shape) for x in tensors}, {})
    with atomic_file(path) as file, bar(f"Writing {path.name}", size) as progress:
        file.write(header)
        for tensor in tensors:
            for start in range(0, tensor.size, _COPIED_BYTES):
                data = tensor.read_lines(start, 1, min(_COPIED_BYTES, tensor.size - start))
                progress.update(file.write(data.data))


def _header(
    tensors: Mapping[str, tuple[torch.dtype, Sequence[int]]], metadata: Mapping[str, str]
) -> tuple[bytes, int]:
    """The start of a safetensors file, and how many bytes follow it."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    size = 0
    for name, (dtype, shape) in tensors.items():
        offsets = [size, size := size + dtype.itemsize * math.prod(shape)]
        entries[name] = {"dtype": _STORED_NAMES[dtype], "shape": shape, "data_offsets": offsets}
    header = json.dumps(entries).encode()
    header = header.ljust(round_up(len(header), 8))
    return len(header).to_bytes(8, "little") + header, size


def _scatter(
    file: BinaryIO, start: int, stack: Stack, part: int, first: int, values: np.ndarray
) -> None:
    """Writes rows of a part among those of the others, with no whole matrix in memory."""
    matrix, rows = stack.locate(part, first, len(values))
    start += matrix * stack.matrix_rows * values.shape[1]
    if not stack.transposed:
        for row, data in zip(rows.tolist(), values, strict=True):
            file.seek(start + row * len(data))
            file.write(data.data)
        return
    size = values.shape[1] // stack.parts[part].shape[1]
    line = np.zeros(rows[-1] + 1 - rows[0], f"u{size}")
    for number, column in enumerate(values.view(line.dtype).T):
        place = file.seek(start + (number * stack.matrix_rows + int(rows[0])) * size)
        os.preadv(file.fileno(), [line.data], place)
        line[rows - rows[0]] = column
        file.write(line.data)
