"""A multimodal model's vision tower, as a Source of its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from outsize.checkpoint.gguf.mmproj import find_mmproj
from outsize.checkpoint.gguf.source import GgufSource
from outsize.checkpoint.manifest import MANIFEST_FILE
from outsize.checkpoint.multimodal import has_text_half, is_for_images
from outsize.checkpoint.source import Source
from outsize.errors import ModelError
from outsize.system.files import read_json

PACKED_FOLDER = "tower"  # Within a packed model's.
_QWEN = "qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp"
_TOWERS = {
    "gemma3": "gemma3_tower",
    "gemma4": "gemma4_tower",
    "idefics3": "idefics3_tower",
    "smolvlm": "idefics3_tower",
} | dict.fromkeys(_QWEN, "qwen_tower")
_FROM_THE_WHOLE = "scale_factor", "mm_tokens_per_image"
_FROM_THE_TEXT = "use_bidirectional_attention", "quantization_config"


class TowerSource(Source):
    """The tower in a checkpoint. Its config is `vision_config`, with what else bears on it."""

    def __init__(self, whole: Source) -> None:
        super().__init__(f"{whole.name} (tower)", whole.folder)
        self._whole = whole

    def config(self) -> dict[str, object]:
        whole, text = self._whole.whole_config(), self._whole.config()
        return {
            **whole["vision_config"],
            **{key: whole.get(key) for key in _FROM_THE_WHOLE},
            **{key: text.get(key) for key in _FROM_THE_TEXT},
            "model_type": _TOWERS[whole["model_type"]],
            "dtype": text.get("dtype") or text.get("torch_dtype"),
            "text_hidden_size": text.get("hidden_size"),
            "preprocessor": self._processor_settings(),
        }

    def index(self) -> dict[str, str] | None:
        """Only the shards that hold a part of it are read, or downloaded."""
        index = self._whole.index()
        return index and {name: shard for name, shard in index.items() if is_for_images(name)}

    def shards(self) -> list[str]:
        if shards := super().shards():
            return shards
        raise ModelError(f"{self._whole.name} has no weights for images. Use one that has them.")

    def side_files(self) -> list[Path]:
        return [path for path in self._whole.side_files() if path.name.endswith("config.json")]

    def fingerprint(self) -> str:
        return self._whole.fingerprint()

    def download_bytes(self, shard: str) -> int:
        return self._whole.download_bytes(shard)

    @contextmanager
    def open_shard(self, shard: str, scratch: Path | None) -> Iterator[Path]:
        with self._whole.open_shard(shard, scratch) as path:
            yield path

    def _processor_settings(self) -> dict[str, Any]:
        """Newer releases of `transformers` keep them within the processor's file."""
        paths = (self.folder / f"{each}_config.json" for each in ("preprocessor", "processor"))
        apart, outer = (read_json(path) if path.is_file() else {} for path in paths)
        inner = outer.get("image_processor")
        own = inner if isinstance(inner, dict) else apart
        return own | {"image_seq_len": outer.get("image_seq_len")}


def find_tower(source: Source, cache: Path, mmproj: str | None = None) -> Source | None:
    """A model's tower, if it has one. Only small files and headers are read."""
    if mmproj is not None or isinstance(source, GgufSource):
        return find_mmproj(source, cache, mmproj)
    if not (source.folder / MANIFEST_FILE).exists():
        return TowerSource(source) if _has_tower(source) else None
    if ((folder := source.folder / PACKED_FOLDER) / MANIFEST_FILE).exists():
        packed = Source(str(folder), folder)  # That of an `mmproj` file has the tower's own config.
        return TowerSource(packed) if _has_tower(packed) else packed
    if _has_tower(source):
        raise ModelError(f"{source.name} was packed without its vision tower. Pack it again.")
    return None


def _has_tower(source: Source) -> bool:
    """Whether its config.json has one of a kind that can be run."""
    whole = source.whole_config()
    known = has_text_half(whole) and whole["model_type"] in _TOWERS
    return known and isinstance(whole.get("vision_config"), dict)
