"""Finds a model by its name, and reads a checkpoint on the Hugging Face Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import (
    are_progress_bars_disabled,
    disable_progress_bars,
    enable_progress_bars,
)

from outsize.checkpoint.gguf.hub_source import HubGgufSource, find_downloaded, holds_only_gguf
from outsize.checkpoint.gguf.source import GgufSource
from outsize.checkpoint.quantisation import DECLARING_FILES
from outsize.checkpoint.repository import HubName, MissingFileError, Snapshot, explained
from outsize.checkpoint.source import (
    SHARD_INDEX,
    SIDE_FILES,
    Source,
    check_letter_case,
    latest_checkpoint,
)
from outsize.errors import ModelError
from outsize.reporting.progress import log


class HubSource(Source):
    """A checkpoint on the Hub. Its weights are fetched only when they are needed.

    Its name may end in @REVISION, for a branch, a tag or a commit. Without the Hub's `listing`,
    its small files are the cached ones, or else are found by the client.
    """

    def __init__(self, name: str, listing: Snapshot | None = None) -> None:
        parsed = HubName.parse(name)
        with explained(parsed), _without_bars():
            folder = _fetch_side_files(parsed, listing)
        super().__init__(str(parsed), folder)
        self._snapshot = Snapshot(parsed, folder.name)

    def for_peft(self) -> dict[str, str | None]:
        repository, _, revision = self._snapshot.name
        return {"base_model_name_or_path": repository, "revision": revision}

    def fingerprint(self) -> str:
        return self._snapshot.commit

    def download_bytes(self, shard: str) -> int:
        try:
            return self._snapshot.download_bytes(shard)
        except MissingFileError as error:
            raise self.no_shard(shard) from error

    @contextmanager
    def open_shard(self, shard: str, scratch: Path | None) -> Iterator[Path]:
        try:
            with self._snapshot.downloaded(shard, scratch) as path:
                yield path
        except MissingFileError as error:
            raise self.no_shard(shard) from error


def find_source(model: str, cache: Path) -> Source:
    """A folder or a GGUF file, if there is one of that name, and otherwise a model on the Hub."""
    path = Path(model).expanduser()
    if model and path.is_dir():
        if (folder := latest_checkpoint(path)) != path:
            log.info("Using %s, the latest checkpoint.", folder)
        check_letter_case(folder)
        return Source(str(folder.resolve()), folder.resolve())
    if path.is_file():
        return GgufSource(path.absolute(), cache)
    name = HubName.parse(model)
    if name.repository.lower().endswith(".gguf") and not name.tag:
        raise ModelError(f"There is no file {model}. One on the Hub is named REPOSITORY:FILE.")
    return _find_on_hub(name, cache)


def _find_on_hub(name: HubName, cache: Path) -> Source:
    with explained(name):
        try:
            listing = Snapshot.fetch(name)
        except (errors.HFValidationError, errors.RevisionNotFoundError):
            raise
        except Exception:  # Whatever keeps the Hub from answering, the cache may do.
            if downloaded := find_downloaded(name):
                return HubGgufSource(downloaded, cache)
            if name.tag:
                raise
            return HubSource(str(name))
    if name.tag or holds_only_gguf(listing):
        return HubGgufSource(listing, cache)
    return HubSource(str(name), listing)


def _fetch_side_files(name: HubName, listing: Snapshot | None) -> Path:
    """Gives their folder."""
    repository, _, revision = name
    patterns = [*SIDE_FILES, *DECLARING_FILES, SHARD_INDEX]
    if listing is None:
        found = huggingface_hub.snapshot_download(
            repository, revision=revision, allow_patterns=patterns
        )
        return Path(found)
    if not (names := list(filter_repo_objects(listing.files, allow_patterns=patterns))):
        raise ModelError(f"{repository} has neither a config.json nor a GGUF file.")
    # The first is asked for by the revision's name, which records its commit for use offline.
    first = huggingface_hub.hf_hub_download(repository, names[0], revision=revision)
    folder = Path(first.removesuffix(names[0]))
    for file in names[1:]:
        huggingface_hub.hf_hub_download(repository, file, revision=folder.name)
    return folder


@contextmanager
def _without_bars() -> Iterator[None]:
    """The small files are nearly always cached, and their bar would show on every start."""
    shown = not are_progress_bars_disabled() and constants.HF_HUB_DISABLE_PROGRESS_BARS is None
    if shown:
        disable_progress_bars()
    try:
        yield
    finally:
        if shown:
            enable_progress_bars()
