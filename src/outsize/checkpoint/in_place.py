"""A model whose checkpoint is used where it lies, with no packed copy."""

import shutil
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from contextlib import closing
from pathlib import Path

from outsize import _native
from outsize.checkpoint.locator import AnyPart, TensorLocator, fingerprint, twins_differ
from outsize.checkpoint.packing import DISK_MARGIN
from outsize.checkpoint.records import digest
from outsize.checkpoint.source import Source
from outsize.checkpoint.source_file import Rows, SourceFile, SourceIndex
from outsize.errors import BudgetError
from outsize.memory.arena import Arena
from outsize.memory.drive import ReadPattern
from outsize.memory.weight import Role, Weight
from outsize.reporting.progress import bar
from outsize.reporting.timeline import Span
from outsize.system.files import nearest_existing
from outsize.system.memo import Memo
from outsize.system.sizes import format_size

BOUNCE_BYTES = _native.BOUNCE_BYTES  # What an open SourceFile holds, beside the pool.
MOST_CONVERTED = 0.1  # With more than this share left to Python, a model streams slowly.


class InPlaceModel:
    """A checkpoint's weights in their own formats. Its files must all be at hand.

    `version` changes whenever a bit of the weights may have, but also if they are only copied.
    """

    def __init__(self, locator: TensorLocator, cache: Path) -> None:
        source, parts = locator.source, locator.check()
        self._index, self._cache = SourceIndex(parts, locator.stamp), cache
        self._formats = [part.format for part in parts]
        self._numbers: dict[str, int] = {}
        names = fingerprint(source.fingerprint(), locator.weights, "", locator.quantisation)
        self.version = digest([names, sorted(stamp[:4] for stamp in self._index.stamps.values())])
        for number, part in enumerate(parts):
            known = self._numbers.setdefault(part.weight.name, number)
            if known != number and part.weight.name in locator.tied.values():
                self._check_twins(part.weight, known, number)

    def weight(self, name: str, shape: tuple[int, ...], role: Role) -> Weight:
        return Weight.lay_out(name, shape, role, self._formats[self._numbers[name]], "original")

    def holds_as_they_are(self, weights: Iterable[Weight]) -> bool:
        """Whether a forecast of the formats was right."""
        return all(
            weight.role is Role.VECTOR
            or weight.format.name == self._formats[self._numbers[weight.name]].name
            for weight in weights
        )

    def open(self, pattern: ReadPattern, parts: Iterable[Weight] = ()) -> SourceFile:
        return SourceFile(self._index, pattern, self._numbers, parts)

    def contents(self, weights: Sequence[Weight]) -> dict[str, tuple[str, list[str]]]:
        """What a packed copy's manifest would say. It reads all of them, once for each version."""
        memo = Memo(self._cache, ["checksums", self.version])
        if (sums := memo.recall()) is None:
            sums = self._checksums([(weight, self._numbers[weight.name]) for weight in weights])
            memo.keep(sums)
        return {w.name: (w.format.name, own) for w, own in zip(weights, sums, strict=True)}

    def _check_twins(self, weight: Weight, *numbers: int) -> None:
        memo = Memo(self._cache, ["twins", self.version, weight.name])
        if not memo.recall():
            name, shape, role = weight.name, weight.shape, weight.role
            twins = [
                Weight.lay_out(name, shape, role, self._formats[n], "original") for n in numbers
            ]
            first, second = self._checksums(list(zip(twins, numbers, strict=True)))
            if first != second:
                raise twins_differ(name)
            memo.keep(True)

    def _checksums(self, weights: Sequence[tuple[Weight, int]]) -> list[list[str]]:
        """Of the slabs of weights, each of which is given with its part's number."""

        def slabs(weight: Weight, number: int) -> list[Rows]:
            firsts, rows = range(0, weight.shape[0], weight.slab_rows), weight.slab_rows
            pairs = zip(firsts, weight.sizes, strict=True)
            return [(number, at, min(rows, weight.shape[0] - at), size) for at, size in pairs]

        room = Arena(2 * max(max(weight.sizes) for weight, _ in weights))
        reads, used, total = list[Future[None]](), 0, sum(weight.size for weight, _ in weights)
        with closing(self.open(ReadPattern())) as file, bar("Checking", total) as progress:

            def finish() -> None:
                with Span("wait", "transfer"):
                    while reads:
                        reads.pop().result()
                progress.update(used)

            for weight, number in weights:
                for rows in slabs(weight, number):
                    if used + rows[3] > room.size:
                        finish()
                        used = 0
                    reads.append(file.fetch_rows(rows, room.address + used, weight.name))
                    used += rows[3]
            finish()
        return [[f"{self._index.checksum(x):016x}" for x in slabs(*each)] for each in weights]


def converts_slowly(parts: Sequence[AnyPart]) -> bool:
    """Whether Python would have to convert so much of them that they could not stream well."""
    matrices = [part for part in parts if part.weight.role is not Role.VECTOR]
    converted = sum(part.weight.parameters for part in matrices if part.stored_rows() is None)
    return converted > MOST_CONVERTED * sum(part.weight.parameters for part in matrices)


def missing_shards(source: Source) -> list[str]:
    return [shard for shard in source.shards() if not (source.folder / shard).is_file()]


def download(source: Source) -> None:
    """Fetches the shards that are missing into the Hugging Face cache, if the disk has room."""
    if not (shards := missing_shards(source)):
        return
    need = sum(map(source.download_bytes, shards)) + DISK_MARGIN
    place = nearest_existing(source.folder / shards[0])
    if need > (free := shutil.disk_usage(place).free):
        raise BudgetError(
            f"Downloading {source.name} needs {format_size(need)} of disk in {place}, and "
            f"{format_size(free)} is free. Free some, set HF_HUB_CACHE to a folder on another "
            "drive, or use `outsize pack --out`, which drops each download once it is packed."
        )
    for shard in shards:
        with source.open_shard(shard, None):
            pass
