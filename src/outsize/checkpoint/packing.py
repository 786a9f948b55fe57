"""Packs a checkpoint into a folder. A kill or a full disk loses only the last few tensors."""

import errno
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache, cached_property
from pathlib import Path

from filelock import FileLock, Timeout

from outsize.checkpoint.gguf.source import GgufSource
from outsize.checkpoint.manifest import (
    JOURNAL_FILE,
    LOCK_FILE,
    LOG_FILE,
    MANIFEST_FILE,
    WEIGHTS_FILE,
    Manifest,
    read_packed,
)
from outsize.checkpoint.multimodal import text_name
from outsize.checkpoint.part import TensorSlice, parts_of
from outsize.checkpoint.quantisation import Quantisation
from outsize.checkpoint.records import digest
from outsize.checkpoint.safetensors_file import StoredTensor, read_header
from outsize.checkpoint.sensitivity import Mix
from outsize.checkpoint.source import Source
from outsize.checkpoint.writer import AnyPart, SlabWriter
from outsize.errors import BudgetError, ModelError
from outsize.memory.stack import Stack
from outsize.memory.weight import Weight
from outsize.reporting.progress import bar, log
from outsize.reporting.timeline import Span
from outsize.system.files import write_atomically
from outsize.system.processor import Processor
from outsize.system.sizes import MIB, format_size

SYNC_BYTES = 256 * MIB
DISK_MARGIN = 64 * MIB

_Headers = Callable[[str], Mapping[str, StoredTensor]]


def fingerprint(
    stamp: str, weights: Iterable[Weight], precision: str, quantisation: Quantisation | None
) -> str:
    """Stands for a source's `stamp`, the tensors that a model takes from it, and their packing."""
    shapes = {weight.name: weight.shape for weight in weights}
    return digest([stamp, shapes, precision, *(quantisation.block if quantisation else ())])


class Packing:
    """Packs `weights` in their order, as far as shards allow, so that one request reads an expert.
    Their formats are only a forecast, since `original` follows each tensor's own type. `stored` has
    the tensors that hold them, `tied` other names for some of those, and `alternatives` other
    tensors that hold the same weights."""

    def __init__(
        self,
        source: Source,
        weights: Sequence[Weight],
        stored: Mapping[str, Stack],
        tied: Mapping[str, str],
        precision: str,
        quantisation: Quantisation | None = None,
        alternatives: Mapping[str, Stack] | None = None,
    ) -> None:
        self._quantisation = quantisation
        self.source = source
        self.precision = precision
        self._places = {weight: place for place, weight in enumerate(weights)}
        self._mix = Mix(weights, precision)
        self._stored = stored
        self._tied = tied
        self.fingerprint = fingerprint(source.fingerprint(), weights, precision, quantisation)
        self.size = sum(weight.size for weight in weights)
        self._stacks = {**(alternatives or {}), **stored}
        self._stacks |= {name: stored[original] for name, original in tied.items()}
        if quantisation and (suffix := quantisation.form.codes_suffix):
            self._stacks |= {name + suffix: stack for name, stack in stored.items()}

    def find(self, folder: Path) -> Manifest | None:
        """The manifest in `folder`, if it holds this very model, complete."""
        with suppress(ModelError):
            if (manifest := read_packed(folder)).fingerprint == self.fingerprint:
                return manifest
        return None

    def run(self, folder: Path, processor: Processor, keep_downloads: bool) -> Manifest:
        """Replaces any other packed model in `folder`."""
        self._check_tensors()
        try:
            with _locked(folder), Span("phase", "packing"):
                return self.find(folder) or self._pack(folder, processor, keep_downloads)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise BudgetError(
                    f"Packing into {folder} stopped: {error.strerror}. Free some disk space and "
                    "run the same command to carry on."
                ) from error
            raise ModelError(
                f"Cannot pack into {folder}: {error.strerror}. Use another folder."
            ) from error

    def _pack(self, folder: Path, processor: Processor, keep_downloads: bool) -> Manifest:
        journal, path = folder / JOURNAL_FILE, folder / WEIGHTS_FILE
        manifest = self._resume(folder)
        shards = self._shards_left(manifest)
        keep_downloads = self._check_disk(folder, manifest, shards, keep_downloads)
        log.info("Packing %s (%s, %s)", self.source.name, self.precision, format_size(self.size))
        with path.open("ab") as file, bar("Packing", self.size, done=manifest.size) as progress:
            writer = SlabWriter(file, processor.start())
            synced, logged = manifest.size, len(manifest.tensors)

            def commit() -> None:
                nonlocal synced, logged
                if count := len(manifest.tensors) - logged:
                    writer.sync()
                    manifest.log(folder / LOG_FILE, count)
                    synced, logged = manifest.size, len(manifest.tensors)

            for shard in shards:
                scratch = None if keep_downloads else folder / "download"
                with self._headers(scratch) as header:
                    for part, weight in self._tensors_in(shard, header):
                        if weight.name not in manifest.tensors:
                            whole = self._with_scales(part, shard, header)
                            packed = writer.append(whole, weight, progress.update)
                            manifest.tensors[weight.name] = packed
                            manifest.size = file.tell()
                        elif weight.name in self._tied.values():
                            whole = self._with_scales(part, shard, header)
                            _check_twins(writer.checksums(whole, weight), manifest, weight)
                        if manifest.size - synced >= SYNC_BYTES:
                            commit()
                    commit()
        self._check_complete(set(manifest.tensors))
        for side_file in self.source.side_files():
            copy = folder / side_file.relative_to(self.source.folder)
            copy.parent.mkdir(exist_ok=True)
            write_atomically(copy, side_file.read_bytes())
        _fold_log(manifest, folder)
        journal.replace(folder / MANIFEST_FILE)
        return manifest

    def _resume(self, folder: Path) -> Manifest:
        """Cuts the weights file back to what the journal vouches for, or starts afresh."""
        journal, path = folder / JOURNAL_FILE, folder / WEIGHTS_FILE
        (folder / MANIFEST_FILE).unlink(missing_ok=True)
        manifest = Manifest(self.source.name, self.fingerprint, self.precision)
        with suppress(ModelError, FileNotFoundError):
            (known := Manifest.read(journal)).replay(folder / LOG_FILE)
            if known.fingerprint == self.fingerprint and path.stat().st_size >= known.size:
                manifest = known
        _fold_log(manifest, folder)
        if manifest.size:
            os.truncate(path, manifest.size)
        else:
            path.unlink(missing_ok=True)  # A process that has the old file open keeps reading it.
        return manifest

    def _shards_left(self, manifest: Manifest) -> list[str]:
        def is_left(name: str) -> bool:
            return text_name(name) in self._tied or not self._parts(name) <= manifest.tensors.keys()

        if self._index is None:
            return self.source.shards()
        return sorted({shard for name, shard in self._index.items() if is_left(name)})

    def _check_disk(self, folder: Path, manifest: Manifest, shards: list[str], keep: bool) -> bool:
        """Refuses if the disk is too small, and says whether downloads can be kept."""
        downloads = [self.source.download_bytes(shard) for shard in shards]
        side_bytes = sum(path.stat().st_size for path in self.source.side_files())
        packed = self.size - manifest.size + side_bytes + DISK_MARGIN
        at_once = sum(sorted(downloads)[-2 if self._quantisation else -1 :])
        begun = sum(path.stat().st_size for path in folder.glob("download-*/*"))
        free, need = shutil.disk_usage(folder).free + begun, packed + at_once
        shared = self.source.folder.stat().st_dev == folder.stat().st_dev
        room = shutil.disk_usage(self.source.folder).free - (packed if shared else DISK_MARGIN)
        keep = keep and sum(downloads) <= room
        if free < (packed if keep else need):
            raise BudgetError(
                f"Packing {self.source.name} needs {format_size(need)} of disk in {folder}, and "
                f"{format_size(free)} is free. Free some, or use a folder on another drive."
            )
        return keep

    def _check_tensors(self) -> None:
        """Checks all that can be known without a download."""
        index = self._index
        present = [s for s in self.source.shards() if (self.source.folder / s).is_file()]
        found = set()
        with self._headers(None) as header:
            for shard in present:
                for part, weight in self._tensors_in(shard, header):
                    if (index or {}).get(part.scales_name or "", shard) in present:
                        self._with_scales(part, shard, header)
                    found.add(weight.name)
        if index:
            awaited = (n for n, s in index.items() if s not in present)
            found = found.union(*map(self._parts, awaited))
        if index or present:
            self._check_complete(found)

    def _check_complete(self, found: set[str]) -> None:
        if missing := [name for name in self._stored if not self._parts(name) <= found]:
            others = f" and {len(missing) - 1} other tensors" if missing[1:] else ""
            raise ModelError(
                f"{self.source.name} lacks {missing[0]}{others}. Check that its weights are "
                "complete and belong with its config.json."
            )

    @cached_property
    def _index(self) -> dict[str, str] | None:
        return self.source.index()

    @contextmanager
    def _headers(self, scratch: Path | None) -> Iterator[_Headers]:
        """A shard is fetched when its header is first asked for, and is there until the end."""
        with ExitStack() as shards:

            @cache
            def header(shard: str) -> dict[str, StoredTensor]:
                place = scratch and scratch.with_name(f"{scratch.name}-{digest(shard)}")
                return read_header(shards.enter_context(self.source.open_shard(shard, place)))

            yield header

    def _tensors_in(self, shard: str, header: _Headers) -> Iterator[tuple[AnyPart, Weight]]:
        for part in self._parts_in(shard, header):
            name, shape, role = part.weight.name, part.weight.shape, part.weight.role
            yield part, self._mix.lay_out(name, shape, role, part.format)

    def _parts_in(self, shard: str, header: _Headers) -> Iterator[AnyPart]:
        if isinstance(self.source, GgufSource):
            yield from self.source.parts(list(self._places))
            return
        parts: list[TensorSlice] = []
        for tensor in sorted(header(shard).values(), key=lambda tensor: tensor.start):
            stack = self._stacks.get(text_name(tensor.name))
            if stack and not (self._index and self._index.get(tensor.name) != shard):
                parts += parts_of(tensor, stack, self._quantisation)
        yield from sorted(parts, key=lambda part: self._places[part.weight])

    def _with_scales(self, part: AnyPart, shard: str, header: _Headers) -> AnyPart:
        """They may be in another shard."""
        if not isinstance(part, TensorSlice) or (name := part.scales_name) is None:
            return part
        if (scales := header((self._index or {}).get(name, shard)).get(name)) is None:
            raise ModelError(
                f"{self.source.name} lacks {name}. Check that its weights are complete."
            )
        return part.with_scales(scales)

    def _parts(self, name: str) -> set[str]:
        stack = self._stacks.get(text_name(name))
        return {part.name for part in stack.parts} if stack else set()


def _fold_log(manifest: Manifest, folder: Path) -> None:
    manifest.write(folder / JOURNAL_FILE)
    (folder / LOG_FILE).unlink(missing_ok=True)


def _check_twins(checksums: list[str], manifest: Manifest, weight: Weight) -> None:
    if checksums != manifest.tensors[weight.name].checksums:
        raise ModelError(
            f"config.json ties the head to {weight.name}, but the checkpoint holds two different "
            "matrices. Set tie_word_embeddings to false to use both."
        )


def _locked(folder: Path) -> AbstractContextManager[object]:
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK_FILE)
    with suppress(Timeout):
        return lock.acquire(timeout=0)
    log.info("Waiting for another process that is packing into %s", folder)
    return lock.acquire()
