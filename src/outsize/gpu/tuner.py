"""Searches a card's best tiles, and keeps them in the cache folder."""

import json
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from outsize.errors import ModelError
from outsize.formats.layouts import Format
from outsize.gpu.case_inputs import CaseInputs
from outsize.gpu.device import NUMERICS, Device
from outsize.gpu.problems import TiledProblem
from outsize.gpu.triton.tuning import MatmulShape, MatmulTile, Tiles, candidates
from outsize.kernels.types import TOKEN_CLASSES, Matrix
from outsize.system.files import read_json, write_atomically
from outsize.system.sizes import MIB, ceil_div

VERSION, TILES_FILE = 1, "gpu-tiles.json"
UNCACHED_BYTES, MOST_COPIES = 160 * MIB, 16  # Turns take different weights, to miss the L2 cache.
LEAST_GAIN = 1.02  # Less than this may be noise.


class Trial(NamedTuple):
    """How a tile did. The times are those of the whole call, which for experts has two shapes."""

    shape: MatmulShape
    tile: MatmulTile
    seconds: float | None  # None if the card cannot run it.
    default_seconds: float
    same_bits: bool
    accepted: bool


def search(device: Device, problem: TiledProblem, until: float) -> Iterator[Trial]:
    """Tries tiles for the shapes of one problem, until that time on the monotonic clock."""
    tiles: Tiles = {}
    kernels, given = device.kernels(tiles=tiles), _RealInputs(device)
    copies = min(MOST_COPIES, ceil_div(UNCACHED_BYTES, problem.weight_bytes))
    copies = copies if problem.tokens <= TOKEN_CLASSES[1] else 1  # Then arithmetic is the limit.
    calls = [problem.set_up(kernels, given) for _ in range(copies)]

    def result() -> list[Tensor]:
        for out in calls[0].outs:
            out.fill_(torch.nan)
        calls[0].make()
        given.finish()
        return [out.view(torch.int32).clone() for out in calls[0].outs]

    def seconds() -> float:
        return replayed_seconds(device, lambda: [call.make() for call in calls]) / copies

    expected = result()
    best = default = seconds()
    for shape, tile in [(each, tile) for each in tiles for tile in candidates(each)]:
        if time.monotonic() > until:
            return
        kept, tiles[shape], taken, same = tiles[shape], tile, None, False
        with suppress(Exception):  # A compiler may raise anything, as for lack of shared memory.
            same, taken = all(map(torch.equal, result(), expected)), seconds()
        if taken and same and taken * LEAST_GAIN < best:
            best = taken
        else:
            tiles[shape] = kept
        yield Trial(shape, tile, taken, default, same, tiles[shape] != kept)


def replayed_seconds(device: Device, work: Callable[[], object]) -> float:
    """The median time of its kernels. They are replayed, so Python's own time is left out."""
    work()
    replay, times, repeats = device.record(work), list[float](), 1
    while len(times) < 3:
        device.compute.mark().wait()
        started = time.perf_counter()
        for _ in range(repeats):
            replay()
        device.compute.mark().wait()
        if (taken := time.perf_counter() - started) < 0.005:
            repeats *= 4
        else:
            times.append(taken / repeats)
    return statistics.median(times)


def read_tiles(cache_root: Path, device: Device) -> Tiles:
    """Those tuned for this card and compiler. A file that cannot be read is as good as none."""
    with suppress(KeyError, TypeError, ValueError):
        rows = _read(cache_root)[_label(device)]
        found = {MatmulShape(*shape): MatmulTile(*tile) for shape, tile in rows}
        return {shape: tile for shape, tile in found.items() if tile in candidates(shape)}
    return {}


def write_tiles(cache_root: Path, device: Device, tiles: Tiles) -> None:
    stored = {"version": VERSION, "cards": _read(cache_root) | {_label(device): [*tiles.items()]}}
    cache_root.mkdir(parents=True, exist_ok=True)
    write_atomically(cache_root / TILES_FILE, json.dumps(stored).encode())


def _read(cache_root: Path) -> dict[str, Any]:
    with suppress(ModelError, KeyError, TypeError, ValueError):
        if (stored := read_json(cache_root / TILES_FILE))["version"] == VERSION:
            return dict(stored["cards"])
    return {}


def _label(device: Device) -> str:
    """Equal bits were shown for one compiler and one form of the kernels."""
    return f"{device.name}, Triton {version('triton')}, {NUMERICS}"


class _RealInputs(CaseInputs):
    """Weights that take their full room, and activations that are made on the device."""

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self._panels: dict[tuple[Format, int], Tensor] = {}

    def normal(self, *shape: int) -> Tensor:
        self._held.append(memory := self._device.allocate(4 * int(np.prod(shape))))
        return memory.view(torch.float32).view(shape).normal_()

    def large_matrix(self, format: Format, rows: int, columns: int) -> Matrix:
        if (key := (format, columns)) not in self._panels:
            self._panels[key] = self.put(self.packed(format, 48, columns))
        panels, count = self._panels[key], ceil_div(rows, 48)
        self._held.append(memory := self._device.allocate(count * len(panels)))
        memory.view(count, -1).copy_(panels)
        return Matrix(format, rows, columns, 48, [each.data_ptr() for each in memory.chunk(count)])
