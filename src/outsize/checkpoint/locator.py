"""Finds a model's weights among the tensors of its checkpoint."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property
from pathlib import Path

from outsize.checkpoint.gguf.part import GgufPart
from outsize.checkpoint.gguf.source import GgufSource
from outsize.checkpoint.namings import naming_of
from outsize.checkpoint.part import JoinedVector, TensorSlice, parts_of
from outsize.checkpoint.quantisation import Quantisation
from outsize.checkpoint.records import digest
from outsize.checkpoint.safetensors_file import StoredTensor, read_header
from outsize.checkpoint.source import FileStamp, Source, file_stamp
from outsize.errors import ModelError
from outsize.memory.stack import Stack
from outsize.memory.weight import Weight

AnyPart = TensorSlice | GgufPart
_Headers = Callable[[str], Mapping[str, StoredTensor]]


def fingerprint(
    stamp: str, weights: Sequence[Weight], precision: str, quantisation: Quantisation | None
) -> str:
    """Stands for a source's `stamp`, the tensors that a model takes from it, and their packing."""
    shapes = {weight.name: weight.shape for weight in weights}
    return digest([stamp, shapes, precision, *(quantisation.identity if quantisation else ())])


class TensorLocator:
    """Says which tensors of a source hold `weights`, shard by shard.

    `stored` has the tensors that should hold them, `tied` other names for some of those, and
    `alternatives` other tensors that hold the same weights. The family's `Naming` finds them all
    under its checkpoints' names too.
    """

    def __init__(
        self,
        source: Source,
        weights: Sequence[Weight],
        stored: Mapping[str, Stack],
        tied: Mapping[str, str],
        quantisation: Quantisation | None = None,
        alternatives: Mapping[str, Stack] | None = None,
    ) -> None:
        self.source, self.weights, self.tied = source, list(weights), tied
        self.quantisation, self._stored = quantisation, stored
        self._stamps: dict[Path, FileStamp] = {}
        self._naming = naming = naming_of(source.config())
        held = {**(alternatives or {}), **stored, **naming.regroup(stored)}
        held |= {name: stored[original] for name, original in tied.items()}
        self._stacks = {naming.module_name(name): stack for name, stack in held.items()}
        self._stacks |= naming.first_pieces(self._stacks)
        if quantisation:
            named = self._stacks.items()
            self._stacks |= {x: stack for name, stack in named for x in quantisation.aliases(name)}

    def stamp(self, path: Path) -> FileStamp:
        """That of a file as it was before its header was read."""
        return self._stamps.get(path) or self.source.stamp(path)

    def shards_with_more_than(self, done: Set[str]) -> list[str]:
        """Those that hold other weights than these, or a tied one's twin."""

        def is_left(name: str) -> bool:
            return self._naming.module_name(name) in self.tied or not self._names_in(name) <= done

        if self._index is None:
            return self.source.shards()
        shards = set[str]()
        for name, shard in self._index.items():
            if shard not in shards and is_left(name):
                shards.add(shard)
        return sorted(shards)

    @contextmanager
    def parts_in(self, shard: str, scratch: Path | None = None) -> Iterator[list[AnyPart]]:
        """In the model's order. A shard is fetched if need be, into `scratch` only for now."""
        with ExitStack() as shards:
            if isinstance(self.source, GgufSource):
                if (path := self._fetch(shards, shard, scratch)) != Path(shard):
                    self._stamps[path] = file_stamp(path)
                yield list(self.source.parts_in(shard, path, self.weights))
            else:
                header = self._headers(shards, scratch)
                yield [self._whole(part, shard, header) for part in self._slices(shard, header)]

    def check(self) -> list[AnyPart]:
        """Checks all that can be known without a download, and gives the parts that it found."""
        if isinstance(self.source, GgufSource):
            return list(self.source.parts(self.weights))
        index, parts, found = self._index, list[AnyPart](), set[str]()
        present = {s: True for s in self.source.shards() if (self.source.folder / s).is_file()}
        with ExitStack() as shards:
            header = self._headers(shards, None)
            # A draft layer has only a few of a large model's shards.
            for shard in filter(present.get, self.shards_with_more_than(set())):
                for part in self._slices(shard, header):
                    if all((index or {}).get(name, shard) in present for name in part.companions):
                        parts.append(self._whole(part, shard, header))
                    found.add(part.weight.name)
        if index:
            found = found.union(*(self._names_in(n) for n, s in index.items() if s not in present))
        if index or present:
            self.check_complete(found)
        return parts

    def check_complete(self, found: Set[str]) -> None:
        stacks = self._stored.items()
        if missing := [name for name, s in stacks if any(w.name not in found for w in s.parts)]:
            others = f" and {len(missing) - 1} other tensors" if missing[1:] else ""
            raise ModelError(
                f"{self.source.name} lacks {missing[0]}{others}. Check that its weights are "
                "complete and belong with its config.json."
            )

    @cached_property
    def _index(self) -> dict[str, str] | None:
        return self.source.index()

    @cached_property
    def _places(self) -> dict[Weight, int]:
        return {weight: place for place, weight in enumerate(self.weights)}

    def _fetch(self, shards: ExitStack, shard: str, scratch: Path | None) -> Path:
        place = scratch and scratch.with_name(f"{scratch.name}-{digest(shard)}")
        return shards.enter_context(self.source.open_shard(shard, place))

    def _headers(self, shards: ExitStack, scratch: Path | None) -> _Headers:
        """A shard is fetched when its header is first asked for, and stays as long as `shards`."""

        @cache
        def header(shard: str) -> dict[str, StoredTensor]:
            path = self._fetch(shards, shard, scratch)
            self._stamps[path] = file_stamp(path)
            return read_header(path)

        return header

    def _slices(self, shard: str, header: _Headers) -> list[TensorSlice]:
        parts: list[TensorSlice] = []
        for tensor in sorted(header(shard).values(), key=lambda tensor: tensor.start):
            stack = self._stacks.get(self._naming.module_name(tensor.name))
            if not stack or (self._index and self._index.get(tensor.name) != shard):
                continue
            if following := self._naming.following(tensor.name):
                parts.append(JoinedVector(tensor, tensor.format, stack, 0, following=following))
            else:
                parts += parts_of(tensor, stack, self.quantisation)
        return sorted(parts, key=lambda part: self._places[part.weight])

    def _whole(self, part: TensorSlice, shard: str, header: _Headers) -> TensorSlice:
        """With its scales and the like, which may be in other shards."""
        index = self._index or {}
        found = {name: header(index.get(name, shard)).get(name) for name in part.companions}
        return part.with_companions({name: tensor for name, tensor in found.items() if tensor})

    def _names_in(self, tensor: str) -> set[str]:
        stack = self._stacks.get(self._naming.module_name(tensor))
        return {part.name for part in stack.parts} if stack else set()


def twins_differ(name: str) -> ModelError:
    return ModelError(
        f"config.json ties the head to {name}, but the checkpoint holds two different "
        "matrices. Set tie_word_embeddings to false to use both."
    )
