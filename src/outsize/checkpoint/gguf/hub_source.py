"""A GGUF model on the Hugging Face Hub. Only its headers are read until its weights are needed."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from outsize.checkpoint.gguf.file import files_of
from outsize.checkpoint.gguf.source import CONVERSION, GgufSource
from outsize.checkpoint.gguf.tags import choose, first_files
from outsize.checkpoint.records import digest
from outsize.checkpoint.repository import HubName, Snapshot, cached_snapshots
from outsize.errors import ModelError
from outsize.reporting.progress import log


class HubGgufSource(GgufSource):
    """The model that a tag names in a repository. It goes by its first file's name, since a
    tag may come to mean another."""

    def __init__(self, snapshot: Snapshot, cache: Path) -> None:
        asked, self.snapshot = snapshot.name, snapshot
        first = choose(asked.repository, snapshot.files, asked.tag)
        self._exact = asked._replace(tag=first)
        if self._exact != asked:
            log.info("Using %s.", self._exact)
        for path in files_of(Path(first)):
            if str(path) not in snapshot.files:
                raise ModelError(f"{asked.repository} lacks {path}, which is a part of {first}.")
        super().__init__(snapshot.folder / first, cache, str(self._exact))
        self._record_if_whole()

    def for_peft(self) -> dict[str, str | None]:
        base = str(self._exact._replace(revision=None))
        return {"base_model_name_or_path": base, "revision": self._exact.revision}

    def fingerprint(self) -> str:
        return digest([CONVERSION, self.snapshot.commit, self._exact.tag])

    def download_bytes(self, shard: str) -> int:
        return self.snapshot.download_bytes(self._in_repository(shard))

    @contextmanager
    def open_shard(self, shard: str, scratch: Path | None) -> Iterator[Path]:
        with self.snapshot.downloaded(self._in_repository(shard), scratch) as path:
            self._record_if_whole()
            yield path

    def _open(self, path: Path) -> BinaryIO:
        if path.is_file():
            return super()._open(path)
        return io.BufferedReader(self.snapshot.remote(self._in_repository(path)))

    def _in_repository(self, path: str | Path) -> str:
        return str(Path(path).relative_to(self.snapshot.folder))

    def _record_if_whole(self) -> None:
        if all(path.is_file() for path in self._files):
            self.snapshot.record_revision()


def holds_only_gguf(snapshot: Snapshot) -> bool:
    """Such repositories often have a config.json too."""
    has_safetensors = any(".safetensors" in name for name in snapshot.files)
    return not has_safetensors and bool(first_files(snapshot.files))


def find_downloaded(name: HubName) -> Snapshot | None:
    """One in the Hugging Face cache that has the whole of the GGUF model that is named."""
    snapshots = cached_snapshots(name)
    if name.tag is None and not all(map(holds_only_gguf, snapshots)):
        return None
    for snapshot in snapshots:
        with suppress(ModelError):
            first = choose(name.repository, snapshot.files, name.tag)
            if all(str(path) in snapshot.files for path in files_of(Path(first))):
                return snapshot
    return None
