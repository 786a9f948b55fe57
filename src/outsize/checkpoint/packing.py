"""Packs a checkpoint into a folder. A kill or a full disk loses only the last few tensors."""

import errno
import os
import shutil
from contextlib import AbstractContextManager, closing, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from outsize.checkpoint.locator import AnyPart, TensorLocator, fingerprint, twins_differ
from outsize.checkpoint.manifest import (
    JOURNAL_FILE,
    LOCK_FILE,
    LOG_FILE,
    MANIFEST_FILE,
    WEIGHTS_FILE,
    Manifest,
    read_packed,
)
from outsize.checkpoint.sensitivity import Mix
from outsize.checkpoint.source_file import SourceFile, SourceIndex
from outsize.checkpoint.writer import ReadRows, SlabWriter
from outsize.errors import BudgetError, ModelError
from outsize.memory.drive import ReadPattern
from outsize.reporting.progress import bar, log
from outsize.reporting.timeline import Span
from outsize.system.files import nearest_existing, write_atomically
from outsize.system.processor import Processor
from outsize.system.sizes import MIB, format_size

SYNC_BYTES = 256 * MIB
DISK_MARGIN = 64 * MIB


class Packing:
    """Packs a model's weights in their order, as far as shards allow, so that one request reads an
    expert. Their formats are only a forecast, since `original` follows each tensor's own type."""

    def __init__(self, locator: TensorLocator, precision: str, side_files: bool = True) -> None:
        self._side_files = locator.source.side_files() if side_files else []
        self.source, self.precision, self._locator = locator.source, precision, locator
        weights, stamp = locator.weights, self.source.fingerprint()
        self._mix = Mix(weights, precision)
        self.fingerprint = fingerprint(stamp, weights, precision, locator.quantisation)
        self.size = sum(weight.size for weight in weights)

    def find(self, folder: Path) -> Manifest | None:
        """The manifest in `folder`, if it holds this very model, complete."""
        with suppress(ModelError):
            if (manifest := read_packed(folder)).fingerprint == self.fingerprint:
                return manifest
        return None

    def run(self, folder: Path, processor: Processor, keep_downloads: bool) -> Manifest:
        """Replaces any other packed model in `folder`."""
        self._locator.check()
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
        shards = self._locator.shards_with_more_than(manifest.tensors.keys())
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

            def pack(part: AnyPart, read: ReadRows) -> None:
                name, shape, role = part.weight.name, part.weight.shape, part.weight.role
                weight = self._mix.lay_out(name, shape, role, part.format)
                if name not in manifest.tensors:
                    manifest.tensors[name] = writer.append(part, read, weight, progress.update)
                    manifest.size = file.tell()
                elif name in self._locator.tied.values():
                    _check_twins(writer.checksums(part, read, weight), manifest, name)
                if manifest.size - synced >= SYNC_BYTES:
                    commit()

            for shard in shards:
                scratch = None if keep_downloads else folder / "download"
                with self._locator.parts_in(shard, scratch) as parts:
                    index = SourceIndex(parts, self._locator.stamp)
                    with closing(SourceFile(index, ReadPattern())) as source:
                        for number, part in enumerate(parts):
                            pack(part, _rows_of(source, number, part.tensor.name))
                    commit()
        self._locator.check_complete(manifest.tensors.keys())
        for side_file in self._side_files:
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

    def _check_disk(self, folder: Path, manifest: Manifest, shards: list[str], keep: bool) -> bool:
        """Refuses if the disk is too small, and says whether downloads can be kept."""
        downloads = [self.source.download_bytes(shard) for shard in shards]
        side_bytes = sum(path.stat().st_size for path in self._side_files)
        packed = self.size - manifest.size + side_bytes + DISK_MARGIN
        at_once = sum(sorted(downloads)[-2 if self._locator.quantisation else -1 :])
        begun = sum(path.stat().st_size for path in folder.glob("download-*/*"))
        free, need = shutil.disk_usage(folder).free + begun, packed + at_once
        place = nearest_existing(self.source.folder / self.source.shards()[0])
        shared = place.stat().st_dev == folder.stat().st_dev
        room = shutil.disk_usage(place).free - (packed if shared else DISK_MARGIN)
        keep = keep and sum(downloads) <= room
        if free < (packed if keep else need):
            raise BudgetError(
                f"Packing {self.source.name} needs {format_size(need)} of disk in {folder}, and "
                f"{format_size(free)} is free. Free some, or use a folder on another drive."
            )
        return keep


def _rows_of(source: SourceFile, number: int, name: str) -> ReadRows:
    def read(first: int, count: int, out: np.ndarray) -> None:
        source.read_rows((number, first, count, out.nbytes), out.ctypes.data, name)

    return read


def _fold_log(manifest: Manifest, folder: Path) -> None:
    manifest.write(folder / JOURNAL_FILE)
    (folder / LOG_FILE).unlink(missing_ok=True)


def _check_twins(checksums: list[str], manifest: Manifest, name: str) -> None:
    if checksums != manifest.tensors[name].checksums:
        raise twins_differ(name)


def _locked(folder: Path) -> AbstractContextManager[object]:
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK_FILE)
    with suppress(Timeout):
        return lock.acquire(timeout=0)
    log.info("Waiting for another process that is packing into %s", folder)
    return lock.acquire()
