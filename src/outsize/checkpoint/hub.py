"""A checkpoint on the Hugging Face Hub. Its weights are fetched only when they are packed."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils.tqdm import (
    are_progress_bars_disabled,
    disable_progress_bars,
    enable_progress_bars,
)

from outsize.checkpoint.gguf.source import GgufSource
from outsize.checkpoint.source import SHARD_INDEX, SIDE_FILES, Source
from outsize.errors import ModelError
from outsize.progress import log


class HubSource(Source):
    """Its name may end in @REVISION, for a branch, a tag or a commit."""

    def __init__(self, name: str) -> None:
        self._repository, _, revision = name.partition("@")
        with _explained(name), _without_bars():
            folder = huggingface_hub.snapshot_download(
                self._repository,
                revision=revision or None,
                allow_patterns=[*SIDE_FILES, SHARD_INDEX],
            )
        super().__init__(name, Path(folder))
        self._commit = self.folder.name

    def for_peft(self) -> dict[str, str | None]:
        revision = self.name.partition("@")[2] or None
        return {"base_model_name_or_path": self._repository, "revision": revision}

    def fingerprint(self) -> str:
        return self._commit

    def download_bytes(self, shard: str) -> int:
        if (self.folder / shard).is_file():
            return 0
        with _explained(self.name):
            url = huggingface_hub.hf_hub_url(self._repository, shard, revision=self._commit)
            try:
                return huggingface_hub.get_hf_file_metadata(url).size or 0
            except errors.EntryNotFoundError as error:
                raise self.no_shard(shard) from error

    @contextmanager
    def open_shard(self, shard: str, scratch: Path | None) -> Iterator[Path]:
        if (self.folder / shard).is_file():
            yield self.folder / shard
            return
        log.info("Downloading %s", shard)
        with _explained(self.name), _plain_http():
            path = huggingface_hub.hf_hub_download(
                self._repository, shard, revision=self._commit, local_dir=scratch
            )
        yield Path(path)
        if scratch:
            shutil.rmtree(scratch)


def find_source(model: str, cache: Path) -> Source:
    """A folder or a GGUF file, if there is one of that name, and otherwise a Hub id."""
    path = Path(model).expanduser()
    if model and path.is_dir():
        return Source(str(path.resolve()), path.resolve())
    if path.is_file():
        return GgufSource(path.absolute(), cache)
    if path.suffix.lower() == ".gguf":
        raise ModelError(f"There is no file {model}. Download it first, with `hf download`.")
    return HubSource(model)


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


@contextmanager
def _plain_http() -> Iterator[None]:
    """Plain downloads hold one small buffer. The Xet client's buffers are outside any budget."""
    before, constants.HF_HUB_DISABLE_XET = constants.HF_HUB_DISABLE_XET, True
    try:
        yield
    finally:
        constants.HF_HUB_DISABLE_XET = before
