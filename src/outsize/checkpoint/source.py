"""A checkpoint in a folder: its small files, and its shards of weights."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, cast

from outsize.checkpoint import pooling
from outsize.checkpoint.multimodal import text_config
from outsize.checkpoint.quantisation import DECLARING_FILES, with_quantisation
from outsize.checkpoint.safetensors_file import unreadable
from outsize.errors import ModelError
from outsize.formats.layouts import Format
from outsize.system.files import read_json

SINGLE_SHARD = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
GENERATION_FILE = "generation_config.json"
# All that a model needs besides its weights.
SIDE_FILES = (
    "config.json",
    GENERATION_FILE,
    "tokenizer.json",
    "tokenizer.model",
    "tekken.json",
    "tiktoken.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    *pooling.FILES,
)


class FileStamp(NamedTuple):
    """What changes whenever a file's bytes may have, and the drive that it is on."""

    inode: int
    size: int
    mtime: int
    ctime: int
    drive: int


def file_stamp(path: Path) -> FileStamp:
    """Waits until a write would get a later time than the last, since a file's clock is coarse."""
    try:
        stat = path.stat()
    except OSError as error:
        raise unreadable(path, error.strerror) from error
    tick = 0.012 if stat.st_ctime_ns % 10**7 else 2
    if 0 <= (age := time.time() - stat.st_ctime) < tick:
        time.sleep(tick - age)
    return FileStamp(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_dev)


class Source:
    """A Hugging Face model in a folder. Subclasses bring theirs from elsewhere."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.folder = folder
        self._shards: list[str] | None = None
        self._stamps: dict[Path, FileStamp] = {}

    def stamp(self, path: Path) -> FileStamp:
        """That of one of its files, as it was when this was first asked."""
        if path not in self._stamps:
            self._stamps[path] = file_stamp(path)
        return self._stamps[path]

    def config(self) -> dict[str, object]:
        """That of the language model, with any quantisation that a file beside it declares."""
        path, config = self._config_file(), text_config(self.whole_config())
        if pooling.is_pooled(self.folder) and self._lacks_head(config):
            names = config.get("architectures") or ["ForCausalLM"]
            config["architectures"] = [str(x).replace("ForCausalLM", "Model") for x in names[:1]]
        return with_quantisation(config, path.parent) if path.name == "config.json" else config

    def whole_config(self) -> dict[str, Any]:
        """With any parts for images."""
        return read_json(self._config_file())

    def side_files(self) -> list[Path]:
        return [path for pattern in SIDE_FILES for path in sorted(self.folder.glob(pattern))]

    def eos_token_ids(self) -> list[int]:
        """Those that its generation_config.json names."""
        path = self.folder / GENERATION_FILE
        return token_ids(read_json(path).get("eos_token_id")) if path.exists() else []

    def index(self) -> dict[str, str] | None:
        """The shard of each tensor, or None if there is only one."""
        path = self.folder / SHARD_INDEX
        if (self.folder / SINGLE_SHARD).exists() or not path.exists():
            return None
        index: Any = read_json(path).get("weight_map")
        # Each name is checked once, since an MoE has up to 100,000 tensors in a few shards.
        named = isinstance(index, dict) and all(isinstance(x, str) for x in index.values())
        if not named or not all(map(_is_plain_name, set(index.values()))):
            raise ModelError(f"{path} must have a weight_map that names files in its own folder.")
        return cast(dict[str, str], index)

    def shards(self) -> list[str]:
        if self._shards is None:  # Plans ask many times, and an index may take 10 MB.
            index = self.index()
            self._shards = [SINGLE_SHARD] if index is None else sorted(set(index.values()))
        return self._shards

    def fingerprint(self) -> str:
        """Changes whenever the weights may have. Unlike mtime, ctime cannot be set back."""
        stats = ((shard, self._present(shard).stat()) for shard in self.shards())
        return " ".join(f"{n}:{s.st_size}:{s.st_mtime_ns}:{s.st_ctime_ns}" for n, s in stats)

    def for_peft(self) -> dict[str, str | None]:
        """How an adapter's config names it."""
        return {"base_model_name_or_path": self.name}

    def format_of(self, name: str) -> Format | None:
        """A weight's type, if that is known without a download."""
        return None

    def download_bytes(self, shard: str) -> int:
        self._present(shard)
        return 0

    @contextmanager
    def open_shard(self, shard: str, scratch: Path | None) -> Iterator[Path]:
        """A shard's file. With `scratch`, a download goes there and is dropped afterwards."""
        yield self._present(shard)

    def no_shard(self, shard: str) -> ModelError:
        if shard == SINGLE_SHARD:
            return ModelError(
                f"{self.name} has no safetensors weights. Other kinds, such as pickled .bin "
                "files, are not read: save the model again with save_pretrained()."
            )
        return ModelError(f"{self.name} lacks {shard}, which its index names. Fetch it again.")

    def _lacks_head(self, config: dict[str, Any]) -> bool:
        """An embedding model's config may name a head that was not saved with it."""
        return not (config.get("tie_word_embeddings") or "lm_head.weight" in (self.index() or ()))

    def _config_file(self) -> Path:
        if not (self.folder / "config.json").exists():
            raise ModelError(f"{self.name} has no config.json, so it is not a Hugging Face model.")
        return self.folder / "config.json"

    def _present(self, shard: str) -> Path:
        if not (self.folder / shard).is_file():
            raise self.no_shard(shard)
        return self.folder / shard


class ConfigSource(Source):
    """Only a config, which is enough for a plan."""

    def __init__(self, path: Path) -> None:
        super().__init__(str(path), path)  # As a folder, it holds nothing.

    def fingerprint(self) -> str:
        return ""

    def _config_file(self) -> Path:
        return self.folder


def latest_checkpoint(folder: Path) -> Path:
    """The folder itself, unless all that it holds are a trainer's `checkpoint-N` folders."""
    if any((folder / name).exists() for name in ("config.json", "adapter_config.json")):
        return folder
    # `transformers` writes that file last.
    whole = [path.parent for path in folder.glob("checkpoint-*/trainer_state.json")]
    steps = {int(n): path for path in whole if (n := path.name.partition("-")[2]).isdecimal()}
    return steps[max(steps)] if steps else folder


def check_letter_case(folder: Path) -> None:
    """Refuses a file that would be passed over in silence, for the case of its name alone."""
    known = *SIDE_FILES, *DECLARING_FILES, SHARD_INDEX, SINGLE_SHARD, "adapter_config.json"
    for path in folder.glob("*"):
        name = path.name.lower()
        if name in known and name != path.name and not (folder / name).exists():
            raise ModelError(f"{path} would not be read under that name. Rename it to {name}.")


def token_ids(named: object) -> list[int]:
    """Configs name one, several or none."""
    return [i for i in (named if isinstance(named, list) else [named]) if type(i) is int]


def _is_plain_name(name: object) -> bool:
    return isinstance(name, str) and name not in ("", "..") and Path(name).name == name
