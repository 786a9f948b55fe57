"""A GGUF model as a Source, whose small files are made once and kept in the cache."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from outsize.checkpoint.gguf.config import make_config
from outsize.checkpoint.gguf.file import GgufHeader, files_of, read_header
from outsize.checkpoint.gguf.names import locate
from outsize.checkpoint.gguf.part import GgufPart, packed_format
from outsize.checkpoint.gguf.vocabulary import tokenizer_files
from outsize.checkpoint.records import digest
from outsize.checkpoint.safetensors_file import StoredTensor
from outsize.checkpoint.source import Source
from outsize.errors import ModelError
from outsize.formats.layouts import Format
from outsize.memory.drive import checksum
from outsize.memory.weight import Weight
from outsize.system.files import write_atomically

_CONVERSION = 2  # Change it with what the small files hold.
_BLOCK = re.compile(r"blk\.(\d{1,9})\.")


class GgufSource(Source):
    """A model in one GGUF file, or split into several."""

    def __init__(self, path: Path, cache: Path) -> None:
        self._files = files_of(path)
        super().__init__(str(self._files[0]), cache / "gguf" / digest(str(self._files[0])))
        header, *others = map(read_header, self._files)
        for other in others:
            header.tensors |= other.tensors
        self._tensors = header.tensors
        try:
            self._config = make_config(header)
            self._split_fused()
            self._write_side_files(header)
        except OSError as error:
            raise ModelError(
                f"Cannot write to {self.folder}: {error.strerror}. Choose another --cache-dir."
            ) from error
        except ModelError:
            raise
        except Exception as error:  # Keys may hold anything, and `tokenizers` raises plain ones.
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:200]
            raise ModelError(f"Cannot use {path}: {cause}. Convert the model again.") from error

    def shards(self) -> list[str]:
        return [self.name]

    def fingerprint(self) -> str:
        stats = map(Path.stat, self._files)
        return digest([_CONVERSION, *((s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats)])

    def format_of(self, name: str) -> Format | None:
        tensor = self._tensors.get(locate(name, self._tensors)[0])
        return packed_format(name, tensor) if tensor else None

    def parts(self, weights: list[Weight]) -> Iterator[GgufPart]:
        """Refuses a file with more in its blocks than that, which would run wrongly."""
        places = [locate(weight.name, self._tensors) for weight in weights]
        used = {name for name, _ in places}
        for name in used - self._tensors.keys():
            raise ModelError(f"{self.name} lacks {name}. Fetch or convert the model again.")
        for name in self._tensors.keys() - used:
            if (block := _BLOCK.match(name)) and int(block[1]) < self._config["num_hidden_layers"]:
                raise ModelError(
                    f"{self.name} has {name}, so it is a variant that is not supported."
                )
        for weight, (name, expert) in zip(weights, places, strict=True):
            yield GgufPart(weight, self._tensors[name], expert, self._config)

    def _split_fused(self) -> None:
        """Newer converters join a recurrent layer's projections in pairs."""
        heads = self._config.get("linear_num_value_heads", 0)
        values = heads * self._config.get("linear_value_head_dim", 0)
        for fused, names, last_rows in (
            ("attn_qkv_gate", ("attn_qkv", "attn_gate"), values),
            ("ssm_beta_alpha", ("ssm_beta", "ssm_alpha"), heads),
        ):
            for name in [name for name in self._tensors if name.endswith(f".{fused}.weight")]:
                for own, half in zip(names, _cut(self._tensors.pop(name), last_rows), strict=True):
                    self._tensors[name.replace(fused, own)] = half

    def _write_side_files(self, header: GgufHeader) -> None:
        """The last file vouches for the others."""
        stamp = self.folder / "made.txt"
        if stamp.is_file() and stamp.read_bytes() == self._stamp():
            return
        files: dict[str, Any] = tokenizer_files(header.values)
        files["config.json"] = json.dumps(self._config, indent=2)
        self.folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            write_atomically(self.folder / name, text.encode())
        write_atomically(stamp, self._stamp())

    def _stamp(self) -> bytes:
        sums = [f"{checksum(path.read_bytes()):x}" for path in self.side_files()]
        return " ".join([self.fingerprint(), *sums]).encode()


def _cut(tensor: StoredTensor, last_rows: int) -> tuple[StoredTensor, StoredTensor]:
    """The two matrices that lie end to end in one."""
    rows, columns = tensor.shape
    if not 0 < last_rows < rows:
        raise ValueError(f"{tensor.name} has too few rows")
    cut = tensor.size // rows * (rows - last_rows)
    first = replace(tensor, shape=(rows - last_rows, columns), size=cut)
    last = replace(tensor, shape=(last_rows, columns), size=tensor.size - cut)
    return first, replace(last, start=tensor.start + cut)
