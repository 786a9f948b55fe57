"""A GGUF model as a Source, whose small files are made once and kept in the cache."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

from outsize.checkpoint.gguf.config import make_config
from outsize.checkpoint.gguf.file import GgufHeader, files_of, open_local, read_header, read_small
from outsize.checkpoint.gguf.fused import split_fused
from outsize.checkpoint.gguf.joined import JoinedGgufPart, joined_format
from outsize.checkpoint.gguf.names import following, locate
from outsize.checkpoint.gguf.part import GgufPart, packed_format
from outsize.checkpoint.gguf.scaled import ScaledGgufPart, scale_name, scaled_format
from outsize.checkpoint.gguf.vocabulary import tokenizer_files
from outsize.checkpoint.part import TensorSlice
from outsize.checkpoint.records import digest
from outsize.checkpoint.safetensors_file import StoredTensor
from outsize.checkpoint.source import Source
from outsize.errors import ModelError
from outsize.formats.layouts import Format
from outsize.memory.drive import checksum
from outsize.memory.weight import Weight
from outsize.system.files import write_atomically

CONVERSION = 3  # Change it with what the small files hold.
_MOST_COPIED_BYTES = 16 << 20  # A larger scale or piece is refused anyway, by its shape.
_BLOCK = re.compile(r"blk\.(\d{1,9})\.")


class GgufSource(Source):
    """A model in one GGUF file, or split into several."""

    def __init__(self, path: Path, cache: Path, name: str | None = None) -> None:
        self._files = files_of(path)
        name = name or str(self._files[0])
        super().__init__(name, cache / "gguf" / digest(name))
        for file in filter(Path.is_file, self._files):
            self.stamp(file)  # Before its header is read, so that any later change is caught.
        header = self.header()
        try:
            self._config = make_config(header)
            self._tensors = split_fused(header.tensors, self._config)
            self._write_side_files(header)
        except OSError as error:
            raise ModelError(
                f"Cannot write to {self.folder}: {error.strerror}. Choose another --cache-dir."
            ) from error
        except ModelError:
            raise
        except Exception as error:  # Keys may hold anything, and `tokenizers` raises plain ones.
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:200]
            raise ModelError(f"Cannot use {name}: {cause}. Convert the model again.") from error
        self._scales = {
            name: scale for name in self._tensors if (scale := self._tensors.get(scale_name(name)))
        }

    def header(self) -> GgufHeader:
        """With the tensors of all its files. It is large, and so it is not kept."""
        header, *others = (read_header(file, self._open) for file in self._files)
        for other in others:
            header.tensors |= other.tensors
        return header

    def shards(self) -> list[str]:
        """Each file's whole path, so they need not lie in `folder`."""
        return list(map(str, self._files))

    def fingerprint(self) -> str:
        stats = map(Path.stat, self._files)
        return digest([CONVERSION, *((s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats)])

    def format_of(self, name: str) -> Format | None:
        if (tensor := self._tensors.get(own := locate(name, self._tensors)[0])) is None:
            return None
        if others := [self._tensors[x] for x in following(own) if x in self._tensors]:
            return joined_format([tensor, *others])
        return scaled_format(tensor, self._scales.get(own)) or packed_format(name, tensor)

    def parts(self, weights: list[Weight]) -> Iterator[GgufPart | TensorSlice]:
        """Refuses a file with more in its blocks than that, which would run wrongly."""
        for weight, (name, expert) in zip(weights, self._places(weights), strict=True):
            if others := following(name):
                yield JoinedGgufPart(weight, [self._tensors[x] for x in (name, *others)])
            else:
                yield self._part(weight, self._tensors[name], expert, self._scales.get(name))

    def parts_in(
        self, shard: str, path: Path, weights: list[Weight]
    ) -> Iterator[GgufPart | TensorSlice]:
        """Those of one file, which is at `path` for now."""
        here = {n: replace(t, path=path) for n, t in self._tensors.items() if str(t.path) == shard}
        scales = {
            name: here.get(scale_name(name)) or self._at_hand(scale)
            for name, scale in self._scales.items()
            if name in here
        }
        for weight, (name, expert) in zip(weights, self._places(weights), strict=True):
            if others := name in here and following(name):
                rest = (here.get(x) or self._at_hand(self._tensors[x]) for x in others)
                yield JoinedGgufPart(weight, [here[name], *rest])
            elif name in here:
                yield self._part(weight, here[name], expert, scales.get(name))

    def _part(
        self, weight: Weight, tensor: StoredTensor, expert: int | None, scale: StoredTensor | None
    ) -> GgufPart:
        if scaled_format(tensor, scale):
            return ScaledGgufPart(weight, tensor, expert, self._config, scale)
        return GgufPart(weight, tensor, expert, self._config)

    def _at_hand(self, scale: StoredTensor) -> StoredTensor:
        """Copied into the cache, if its own file has not been downloaded or has been dropped."""
        if scale.path.is_file() or scale.size > _MOST_COPIED_BYTES:
            return scale
        copy = self.folder / f"{digest([self.fingerprint(), scale.name])}.scale"
        write_atomically(copy, read_small(scale, self._open))
        return replace(scale, path=copy, start=0)

    def _places(self, weights: list[Weight]) -> list[tuple[str, int | None]]:
        places = [locate(weight.name, self._tensors) for weight in weights]
        used = {name for name, _ in places}
        used = used.union(*map(following, used))
        for name in used - self._tensors.keys():
            raise ModelError(f"{self.name} lacks {name}. Fetch or convert the model again.")
        # An input's scale is for rounding activations to the weights' type, which is never done.
        stems = (name.removesuffix(".weight") for name in used)
        used |= {f"{stem}.{kind}" for stem in stems for kind in ("scale", "input_scale")}
        # A layer for multi-token prediction is read apart, and may hold copies of the model's.
        blocks = {int(found[1]) for found in map(_BLOCK.match, used) if found}
        blocks = {block for block in blocks if block < self._config["num_hidden_layers"]}
        for name in self._tensors.keys() - used:
            if (block := _BLOCK.match(name)) and int(block[1]) in blocks:
                raise ModelError(
                    f"{self.name} has {name}, so it is a variant that is not supported."
                )
        return places

    def _open(self, path: Path) -> BinaryIO:
        return open_local(path)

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
