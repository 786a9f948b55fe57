"""A repository on the Hugging Face Hub, and its files in the Hugging Face cache."""

import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Self

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name

from outsize.checkpoint.download import RemoteFile, bytes_held, download
from outsize.errors import ModelError
from outsize.reporting.progress import log
from outsize.system.files import write_atomically

_HOST = re.compile(r"(?:https?://)?(?:hf|huggingface)\.co/", re.IGNORECASE)
_FILE_URL = re.compile(r"([^/]+/[^/]+)/(?:blob|resolve)/([^/]+)/([^?]+\.gguf)(?:\?.*)?")
_COMMIT = re.compile("[0-9a-f]{40}")


class HubName(NamedTuple):
    """REPOSITORY:TAG@REVISION. The tag names a GGUF file, and either part may be left out."""

    repository: str
    tag: str | None
    revision: str | None

    @classmethod
    def parse(cls, name: str) -> Self:
        if host := _HOST.match(name):
            name = name[host.end() :]
            if url := _FILE_URL.fullmatch(name):
                return cls(url[1], url[3], None if url[2] == "main" else url[2])
        name, _, revision = name.partition("@")
        repository, _, tag = name.partition(":")
        if not tag:
            revision, _, tag = revision.partition(":")
        # `latest` is Ollama's word for the default.
        return cls(repository, None if tag.lower() in ("", "latest") else tag, revision or None)

    def __str__(self) -> str:
        tag, revision = self.tag and f":{self.tag}", self.revision and f"@{self.revision}"
        return f"{self.repository}{tag or ''}{revision or ''}"


class Snapshot:
    """A repository at one commit. Its `files` lie under `folder` once they are downloaded."""

    def __init__(self, name: HubName, commit: str, files: Collection[str] = ()) -> None:
        self.name, self.commit, self.files = name, commit, files
        self._stored = _cache_folder(name)
        self.folder = self._stored / "snapshots" / commit

    @classmethod
    def fetch(cls, name: HubName) -> Self:
        """Asks the Hub for its listing. Mirrors serve that one, but may not serve its trees."""
        info = huggingface_hub.model_info(name.repository, revision=name.revision)
        if not _COMMIT.fullmatch(info.sha or ""):
            raise ModelError(f"The Hub states no commit for {name}. Check HF_ENDPOINT.")
        names = (each.rfilename for each in info.siblings or ())
        return cls(name, str(info.sha), list(filter(_stays_inside, names)))

    def download_bytes(self, file: str) -> int:
        if (self.folder / file).is_file():
            return 0
        _, size, etag = self._describe(file)
        return size - bytes_held(self._stored / "blobs" / etag)

    @contextmanager
    def downloaded(self, file: str, scratch: Path | None) -> Iterator[Path]:
        """With `scratch`, a download goes there and is dropped afterwards."""
        if (path := self.folder / file).is_file():
            yield path
            return
        log.info("Downloading %s", file)
        url, size, etag = self._describe(file)
        blob = self._stored / "blobs" / etag
        with explained(self.name):
            if scratch and not bytes_held(blob):
                path = scratch / f"{etag}{path.suffix}"
                download(url, path, size, etag, scratch / "lock")
            else:
                lock = self._stored.parent / ".locks" / self._stored.name / f"{etag}.lock"
                download(url, blob, size, etag, lock)
                # It finds the blob, so it downloads nothing, and links it into the snapshot.
                huggingface_hub.hf_hub_download(self.name.repository, file, revision=self.commit)
        yield path
        if scratch:
            shutil.rmtree(scratch, ignore_errors=True)

    def remote(self, file: str) -> RemoteFile:
        """For reading a little of a file that has not been downloaded."""
        url, size, _ = self._describe(file)
        return RemoteFile(url, size, lambda: explained(self.name))

    def record_revision(self) -> None:
        """Notes the revision's commit as the Hub's client does, for use offline."""
        if (ref := _ref(self.name)) and ref.name != self.commit != _read_ref(self.name):
            with suppress(OSError):  # The cache may be read-only.
                ref.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(ref, self.commit.encode())

    def _describe(self, file: str) -> tuple[str, int, str]:
        """Its address, its size, and the tag of its content."""
        with explained(self.name):
            url = huggingface_hub.hf_hub_url(self.name.repository, file, revision=self.commit)
            try:
                found = huggingface_hub.get_hf_file_metadata(url)
            except errors.EntryNotFoundError as error:
                raise MissingFileError(f"{self.name} lacks {file}.") from error
        if found.size is None or not found.etag or not re.fullmatch(r"[\w-]+", found.etag):
            raise ModelError(
                f"{url} states no size or plain ETag. Check HF_ENDPOINT and any proxy."
            )
        return url, found.size, found.etag


class MissingFileError(ModelError):
    """A repository has no file of some name."""


def cached_snapshots(name: HubName) -> list[Snapshot]:
    """With the files that have been downloaded. The revision's own comes first, and if none was
    named, then the others, newest first: two files may have been fetched a commit apart."""
    own = _read_ref(name) or name.revision
    folders = [
        folder
        for folder in _cache_folder(name).glob("snapshots/*/")
        if folder.name == own or not name.revision
    ]
    folders.sort(key=lambda folder: (folder.name == own, folder.stat().st_mtime), reverse=True)
    return [
        Snapshot(name, f.name, [str(p.relative_to(f)) for p in f.rglob("*") if p.is_file()])
        for f in folders
    ]


@contextmanager
def explained(name: HubName) -> Iterator[None]:
    """Turns the client's errors into ours."""
    try:
        yield
    except ModelError:
        raise
    except errors.HFValidationError as error:
        raise ModelError(f"{str(name)!r} is neither a folder nor a Hugging Face id.") from error
    except errors.GatedRepoError as error:
        raise ModelError(
            f"{name} is gated. Accept its terms on huggingface.co, then run `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise ModelError(f"{name} names no branch, tag or commit of that model.") from error
    except Exception as error:  # The client's transports raise many unrelated types.
        absent = errors.RepositoryNotFoundError, errors.LocalEntryNotFoundError
        refused = isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 403
        if not (refused or isinstance(error, (*absent, errors.OfflineModeIsEnabled))):
            reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
            raise ModelError(f"Cannot fetch {name}: {reason}. Mend that and run again.") from error
        if constants.HF_HUB_OFFLINE:
            raise ModelError(
                f"{name} is not a folder, and has not been downloaded. Unset HF_HUB_OFFLINE."
            ) from error
        raise ModelError(
            f"{name} is not a folder, and could not be found on Hugging Face. Check the name and "
            "the network; a private or gated model needs `hf auth login`."
        ) from error


def _cache_folder(name: HubName) -> Path:
    folder = repo_folder_name(repo_id=name.repository, repo_type="model")
    return Path(constants.HF_HUB_CACHE).expanduser().resolve() / folder


def _ref(name: HubName) -> Path | None:
    revision = name.revision or constants.DEFAULT_REVISION
    return _cache_folder(name) / "refs" / revision if _stays_inside(revision) else None


def _read_ref(name: HubName) -> str | None:
    ref = _ref(name)
    return ref.read_text().strip() if ref and ref.is_file() else None


def _stays_inside(name: str) -> bool:
    return not Path(name).is_absolute() and ".." not in Path(name).parts
