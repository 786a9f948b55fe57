"""A checkpoint on the Hugging Face Hub. Its weights are fetched only when they are packed."""

import re
import shutil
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

from outsize.checkpoint.download import bytes_held, download
from outsize.checkpoint.gguf.source import GgufSource
from outsize.checkpoint.quantisation import DECLARING_FILES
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
    """A model on the Hub. Its name may end in @REVISION, for a branch, a tag or a commit."""

    def __init__(self, name: str) -> None:
        self._repository, _, revision = name.partition("@")
        with _explained(name), _without_bars():
            folder = _fetch_side_files(self._repository, revision or None)
        super().__init__(name, folder)
        self._commit = self.folder.name
        self._stored = self.folder.parents[1]  # Its part of the Hugging Face cache.

    def for_peft(self) -> dict[str, str | None]:
        revision = self.name.partition("@")[2] or None
        return {"base_model_name_or_path": self._repository, "revision": revision}

    def fingerprint(self) -> str:
        return self._commit

    def download_bytes(self, shard: str) -> int:
        if (self.folder / shard).is_file():
            return 0
        _, size, etag = self._describe(shard)
        return size - bytes_held(self._stored / "blobs" / etag)

    @contextmanager
    def open_shard(self, shard: str, scratch: Path | None) -> Iterator[Path]:
        if (self.folder / shard).is_file():
            yield self.folder / shard
            return
        log.info("Downloading %s", shard)
        url, size, etag = self._describe(shard)
        blob = self._stored / "blobs" / etag
        with _explained(self.name):
            if scratch and not bytes_held(blob):
                download(url, path := scratch / f"{etag}.safetensors", size, etag, scratch / "lock")
            else:
                lock = self._stored.parent / ".locks" / self._stored.name / f"{etag}.lock"
                download(url, blob, size, etag, lock)
                # It finds the blob, so it downloads nothing, and links it into the snapshot.
                huggingface_hub.hf_hub_download(self._repository, shard, revision=self._commit)
                path = self.folder / shard
        yield path
        if scratch:
            shutil.rmtree(scratch, ignore_errors=True)

    def _describe(self, shard: str) -> tuple[str, int, str]:
        """Its address, its size, and the tag of its content."""
        with _explained(self.name):
            url = huggingface_hub.hf_hub_url(self._repository, shard, revision=self._commit)
            try:
                found = huggingface_hub.get_hf_file_metadata(url)
            except errors.EntryNotFoundError as error:
                raise self.no_shard(shard) from error
        if found.size is None or not found.etag or not re.fullmatch(r"[\w-]+", found.etag):
            raise ModelError(
                f"{url} states no size or plain ETag. Check HF_ENDPOINT and any proxy."
            )
        return url, found.size, found.etag


def find_source(model: str, cache: Path) -> Source:
    """A folder or a GGUF file, if there is one of that name, and otherwise a Hub id."""
    path = Path(model).expanduser()
    if model and path.is_dir():
        if (folder := latest_checkpoint(path)) != path:
            log.info("Using %s, the latest checkpoint.", folder)
        check_letter_case(folder)
        return Source(str(folder.resolve()), folder.resolve())
    if path.is_file():
        return GgufSource(path.absolute(), cache)
    if path.suffix.lower() == ".gguf":
        raise ModelError(f"There is no file {model}. Download it first, with `hf download`.")
    return HubSource(model)


def _fetch_side_files(repository: str, revision: str | None) -> Path:
    """Gives their folder. `snapshot_download` would list a commit's tree, which mirrors of the Hub
    may not serve, so it is left to find what is cached when the Hub cannot be reached."""
    patterns = [*SIDE_FILES, *DECLARING_FILES, SHARD_INDEX]
    try:
        info = huggingface_hub.model_info(repository, revision=revision)
    except Exception:  # Whatever the cause is, that call meets it too, and names it.
        found = huggingface_hub.snapshot_download(
            repository, revision=revision, allow_patterns=patterns
        )
        return Path(found)
    names = [each.rfilename for each in info.siblings or ()]
    names = list(filter_repo_objects(names, allow_patterns=patterns))
    if not names:
        raise ModelError(f"{repository} has no config.json. For GGUF, use `hf download` first.")
    # The first is asked for by the revision's name, which records its commit for use offline.
    first = huggingface_hub.hf_hub_download(repository, names[0], revision=revision)
    folder = Path(first.removesuffix(names[0]))
    for name in names[1:]:
        huggingface_hub.hf_hub_download(repository, name, revision=folder.name)
    return folder


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except errors.HFValidationError as error:
        raise ModelError(f"{name!r} is neither a folder nor a Hugging Face id.") from error
    except errors.GatedRepoError as error:
        raise ModelError(
            f"{name} is gated. Accept its terms on huggingface.co, then run `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise ModelError(f"{name} names no branch, tag or commit of that model.") from error
    except (
        errors.RepositoryNotFoundError,
        errors.LocalEntryNotFoundError,
        errors.OfflineModeIsEnabled,
    ) as error:
        if constants.HF_HUB_OFFLINE:
            raise ModelError(
                f"{name} is not a folder, and has not been downloaded. Unset HF_HUB_OFFLINE."
            ) from error
        raise ModelError(
            f"{name} is not a folder, and could not be found on Hugging Face. Check the name and "
            "the network; a private or gated model needs `hf auth login`."
        ) from error
    except Exception as error:  # The client's transports raise many unrelated types.
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise ModelError(f"Cannot fetch {name}: {reason}. Mend that and run again.") from error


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
