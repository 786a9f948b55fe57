"""Measures the processor and the drive, with the code that will use them."""

import itertools
import os
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from outsize._native import BLOCKED_TOKENS, Cpu
from outsize.formats.layouts import COMPRESSED, Format
from outsize.memory.arena import Arena
from outsize.memory.drive import ReadPattern, open_reader
from outsize.memory.written_file import WrittenFile
from outsize.system.processor import Processor
from outsize.system.sizes import KIB, MIB

PATTERNS = tuple(
    ReadPattern(kibibytes * KIB, depth)
    for kibibytes, depth in ((128, 16), (128, 48), (512, 16), (1024, 4), (1024, 16), (4096, 8))
)
PROBE_BYTES = 256 * MIB  # Beyond the last cache of most processors.
TIMED_SECONDS = 0.3
_READ_BYTES = 8 * MIB
_READERS = 4
_SLAB_ROWS, _COLUMNS = 128, 2048


@dataclass(frozen=True)
class ComputeRates:
    """For matmul in one weight format."""

    bytes_per_second: float  # With one token, which memory bounds.
    operations_per_second: float  # With many, which arithmetic bounds.
    probe_bytes: int


@dataclass(frozen=True)
class DriveRate:
    bytes_per_second: float
    request_bytes: int
    depth: int

    @property
    def pattern(self) -> ReadPattern:
        return ReadPattern(self.request_bytes, self.depth)


def probe_compute(processor: Processor, format: Format, probe_bytes: int) -> ComputeRates:
    """Uses `probe_bytes` of memory for weights, and 4 MiB more."""
    cpu, weights, scratch = processor.start(), Arena(probe_bytes), Arena(4 * MIB)
    weights.tensor().numpy().fill(0x3C)  # An ordinary number in every format.
    slab_bytes = format.matrix_bytes(_SLAB_ROWS, _COLUMNS)
    if format is COMPRESSED:
        slab_bytes = _fill_compressed(cpu, weights)
    slabs = range(weights.address, weights.address + probe_bytes - slab_bytes + 1, slab_bytes)
    rows = len(slabs) * _SLAB_ROWS

    def multiply(tokens: int, rows: int) -> None:
        out = scratch.address + 2 * MIB
        target = format.code, slabs, _SLAB_ROWS, rows, 0, out, rows, None
        if tokens >= BLOCKED_TOKENS and not format.quantised:
            cpu.linear(scratch.address, tokens, _COLUMNS, target)
        else:
            cpu.matmul(scratch.address, tokens, _COLUMNS, [target])

    few_rows = min(rows, 2048)
    return ComputeRates(
        format.matrix_bytes(rows, _COLUMNS) / typical_seconds(lambda: multiply(1, rows)),
        2 * 128 * few_rows * _COLUMNS / typical_seconds(lambda: multiply(128, few_rows)),
        probe_bytes,
    )


def _fill_compressed(cpu: Cpu, weights: Arena) -> int:
    """With copies of one slab of normal values. Gives its size."""
    normal = np.random.default_rng(0).standard_normal(_SLAB_ROWS * _COLUMNS, np.float32)
    plain = (normal.view(np.uint32) >> 16).astype(np.uint16)
    size = cpu.compress(plain.ctypes.data, _SLAB_ROWS, _COLUMNS, weights.address)
    for start in range(size, weights.size - size + 1, size):
        cpu.copy(weights.address + start, weights.address, size)
    return size


def probe_drive(path: Path, seconds: float = 0.1) -> DriveRate:
    """The best way to read a file. Each pattern gets two turns, since a drive's speed drifts."""
    buffers = Arena(_READERS * _READ_BYTES)
    size = min(_READ_BYTES, path.stat().st_size // 4096 * 4096)
    pieces = path.stat().st_size // size
    turns = itertools.count(random.randrange(pieces))  # No probe warms a cache for the next.

    def rate(pattern: ReadPattern) -> float:
        reader = open_reader(path, pattern)
        start = time.perf_counter()

        def keep_reading(buffer: int) -> int:
            count = 0
            while not count or time.perf_counter() - start < seconds:
                piece = next(turns) * 1_000_003 % pieces  # All over the file, past any cache.
                reader.read(buffers.address + buffer * _READ_BYTES, size, piece * size)
                count += 1
            return count

        with ThreadPoolExecutor(_READERS) as pool:
            return (
                size * sum(pool.map(keep_reading, range(_READERS))) / (time.perf_counter() - start)
            )

    there = [rate(pattern) for pattern in PATTERNS]
    back = [rate(pattern) for pattern in reversed(PATTERNS)][::-1]
    rates = {pattern: (a + b) / 2 for pattern, a, b in zip(PATTERNS, there, back, strict=True)}
    best = max(rates, key=rates.__getitem__)
    return DriveRate(rates[best], best.request_bytes, best.depth)


def probe_writes(path: Path) -> DriveRate:
    """Fills the empty file twice, as a run overwrites its state, and times the second turn."""
    buffer, offsets = Arena(_READ_BYTES), range(0, PROBE_BYTES, _READ_BYTES)
    buffer.view(_READ_BYTES)[:] = os.urandom(_READ_BYTES)
    with closing(WrittenFile(path, ReadPattern())) as file, ThreadPoolExecutor(_READERS) as pool:
        for _turn in range(2):
            start = time.perf_counter()
            list(pool.map(partial(file.write, buffer.address, _READ_BYTES), offsets))
            file.sync()
    return DriveRate(PROBE_BYTES / (time.perf_counter() - start), _READ_BYTES, _READERS)


def write_probe_file(path: Path) -> None:
    noise = os.urandom(MIB)  # Some drives read zeros faster than data.
    with path.open("wb") as file:
        for _ in range(PROBE_BYTES // MIB):
            file.write(noise)
        file.flush()
        os.fdatasync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def typical_seconds(work: Callable[[], None]) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times) < TIMED_SECONDS:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return sorted(times)[len(times) // 2]
