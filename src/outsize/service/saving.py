"""A client's adapter on disk: a PEFT folder, with a record of its own and perhaps AdamW's state."""

import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from outsize.checkpoint.adapter_export import export_adapter
from outsize.checkpoint.export import write_tensors
from outsize.checkpoint.records import RecordFormat
from outsize.checkpoint.safetensors_file import read_header
from outsize.errors import BudgetError, DamagedError, InputError
from outsize.memory.arena import Arena
from outsize.memory.stack import Stack
from outsize.memory.weight import Weight
from outsize.runtime.model_files import ModelFiles
from outsize.service.client import AdapterSpec, ClientAdapter, Values
from outsize.system.files import sync_folder

RECORD_FILE = "outsize_client.json"
MOMENT_FILES = "exp_avg.safetensors", "exp_avg_sq.safetensors"  # As PyTorch names the two.
_RECORD = RecordFormat("client", 1)


def save(
    adapter: ClientAdapter,
    folder: Path,
    files: ModelFiles,
    optimiser: bool,
    between: Callable[[], None],
) -> None:
    """Gradients that no step has taken yet are not saved."""

    def rows(arena: Arena, weights: Sequence[Weight]) -> Iterator[np.ndarray]:
        for values in adapter.rows(arena, weights):
            between()
            yield values

    arenas = [adapter.values, *adapter.moments] if optimiser else [adapter.values]
    record = {
        "spec": asdict(adapter.spec),
        "updates": adapter.updates,
        "checksums": [_checksum(rows(arena, _in_order(adapter))) for arena in arenas],
    }
    tensors = {weight.name: Stack(weight.shape, [weight]) for weight in adapter.weights}
    try:
        with _atomic_folder(folder) as draft:
            export_adapter(
                draft, files.source, None, files.precision, files.model.weights, adapter.factors,
                partial(rows, adapter.values), torch.float32,
            )  # fmt: skip
            for name, arena in zip(MOMENT_FILES, arenas[1:], strict=False):
                write_tensors(draft / name, tensors, partial(rows, arena), torch.float32, {})
            _RECORD.write(draft / RECORD_FILE, record)
    except OSError as error:
        raise BudgetError(
            f"Cannot save the adapter: {error.strerror}. Mend that, and save it again."
        ) from error


def load(adapter: ClientAdapter, folder: Path, files: ModelFiles, optimiser: bool) -> None:
    """Checks all that it will read before it changes anything."""
    record = _read_record(folder)
    saved, sums = AdapterSpec(**record["spec"]), record["checksums"]
    if replace(saved, seed=adapter.spec.seed) != adapter.spec:
        raise InputError(
            f"The saved adapter has {_described(saved)}, and this one has "
            f"{_described(adapter.spec)}. Load it into one like it."
        )
    if optimiser and len(sums) == 1:
        raise InputError("That adapter was saved without its optimiser. Load its weights alone.")
    stored = files.find_adapter(folder)
    if stored.factors.keys() != adapter.factors.keys():
        raise InputError("That adapter was trained over another model. Serve that one to load it.")
    moments = [_stored_moment(folder / name) for name in MOMENT_FILES if optimiser]
    for values, known in zip([stored.values, *moments], sums, strict=False):
        if _checksum(map(values, _in_order(adapter))) != known:
            raise DamagedError(f"The adapter in {folder} is damaged. Load an earlier one.")
    adapter.reset(stored.values, moments, record["updates"] if optimiser else 0)


def read_spec(folder: Path) -> AdapterSpec:
    return AdapterSpec(**_read_record(folder)["spec"])


def _read_record(folder: Path) -> dict[str, Any]:
    if not (folder / RECORD_FILE).is_file():
        raise InputError(f"{folder} holds no adapter that a training server has saved.")
    return _RECORD.read(folder / RECORD_FILE)


def _stored_moment(path: Path) -> Values:
    tensors = read_header(path)

    def values(weight: Weight) -> np.ndarray:
        tensor = tensors.get(weight.name)
        if not tensor or (tensor.dtype, tensor.shape) != ("F32", weight.shape):
            raise DamagedError(f"{path} is damaged: it lacks {weight.name}. Load an earlier one.")
        return tensor.read().view(np.float32).reshape(weight.shape)

    return values


def _in_order(adapter: ClientAdapter) -> list[Weight]:
    """That of the checksums, which must not depend on how a release declares a model."""
    return [weight for name in sorted(adapter.factors) for weight in adapter.factors[name].weights]


def _checksum(arrays: Iterable[np.ndarray]) -> str:
    total = xxhash.xxh3_64()
    for values in arrays:
        total.update(np.ascontiguousarray(values).data)
    return total.hexdigest()


def _described(spec: AdapterSpec) -> str:
    targets = [name for name in ("attention", "mlp", "head") if getattr(spec, name)]
    return f"rank {spec.rank} and alpha {spec.alpha:g} on {', '.join(targets)}"


@contextmanager
def _atomic_folder(folder: Path) -> Iterator[Path]:
    """Gives a draft, which takes the name once it is whole. Any older folder stays until then."""
    hidden = f".{uuid.uuid4().hex}"
    draft, old = folder.with_name(f"{hidden}.tmp"), folder.with_name(f"{hidden}.old")
    try:
        draft.mkdir(parents=True)
        yield draft
        sync_folder(draft)
        if folder.exists():
            folder.rename(old)
        try:
            draft.rename(folder)
        finally:
            if old.exists() and not folder.exists():
                old.rename(folder)
        sync_folder(folder.parent)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
