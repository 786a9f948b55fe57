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
from statistics import median_high

import numpy as np

from outsize._native import BLOCKED_TOKENS, PAGE_TOKENS, AttentionShape, Cpu
from outsize.formats.layouts import F16, F32, Format
from outsize.memory.arena import Arena
from outsize.memory.drive import ReadPattern, checksum, open_reader
from outsize.memory.kv import KVCache, PageLayout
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
_BLOCK_KERNELS = 10  # About how many a block runs for one token.


@dataclass(frozen=True)
class ComputeRates:
    """A processor's speed at matmul in one weight format."""

    bytes_per_second: float  # With one token, which memory bounds.
    operations_per_second: float  # With many, which arithmetic bounds.
    probe_bytes: int


@dataclass(frozen=True)
class Overheads:
    """What a processor takes for the work around a block's matmuls."""

    attention_operations_per_second: float
    block_seconds: float  # For its barriers and its smallest kernels.


@dataclass(frozen=True)
class DriveRate:
    """A drive's speed, and how it was reached. The defaults are for one that is only described."""

    bytes_per_second: float
    request_bytes: int = ReadPattern.request_bytes
    depth: int = ReadPattern.depth
    cpu_seconds_per_byte: float = 0.25e-9  # Of one core, for the OS and the checksum.

    @property
    def pattern(self) -> ReadPattern:
        return ReadPattern(self.request_bytes, self.depth)


def probe_compute(processor: Processor, format: Format, probe_bytes: int) -> ComputeRates:
    """Uses `probe_bytes` of memory for weights, and 4 MiB more."""
    cpu, weights, scratch = processor.start(), Arena(probe_bytes), Arena(4 * MIB)
    weights.tensor().numpy().fill(0x3C)  # An ordinary number in every format.
    slab_bytes = format.matrix_bytes(_SLAB_ROWS, _COLUMNS)
    if format.compresses:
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


def probe_overheads(processor: Processor) -> Overheads:
    """Times a usual layer's attention for a prompt, and matmuls too small to take any time."""
    cpu, tokens, heads, cache = processor.start(), 256, 16, KVCache(4, 64)
    page_bytes, size = PageLayout([cache], F16).page_bytes, 4 * tokens * heads * cache.head_dim
    zeros, out, pages = Arena(size), Arena(size), Arena(tokens // PAGE_TOKENS * page_bytes)
    counting = np.arange(tokens, dtype=np.int32).ctypes  # The positions, and the page table.
    shape = AttentionShape(heads, cache.kv_heads, cache.head_dim, cache.head_dim, F16.code, 0, 1)
    rows = *[zeros.address] * 3, out.address, 0, counting.data, zeros.address
    attend = partial(
        cpu.attention, shape, 0, tokens, rows, counting.data, pages.address, page_bytes, 0, tokens
    )
    target = F32.code, [zeros.address], _SLAB_ROWS, _SLAB_ROWS, 0, out.address, _SLAB_ROWS, None

    def block() -> None:
        for _ in range(_BLOCK_KERNELS):
            cpu.matmul(zeros.address, 1, 32, [target])

    operations = 2 * heads * cache.head_dim * tokens * (tokens + 1)
    return Overheads(operations / typical_seconds(attend, 0.2), typical_seconds(block, 0.1))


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

    def measure(pattern: ReadPattern) -> tuple[float, float]:
        reader, end = open_reader(path, pattern), time.perf_counter() + seconds

        def keep_reading(worker: int) -> int:
            count = 0
            while not count or time.perf_counter() < end:
                piece = next(turns) * 1_000_003 % pieces  # All over the file, past any cache.
                reader.read(buffers.address + worker * _READ_BYTES, size, piece * size)
                count += 1
            return count * size

        return _transfer(keep_reading)

    there = [measure(pattern) for pattern in PATTERNS]
    back = [measure(pattern) for pattern in reversed(PATTERNS)][::-1]
    means = dict(zip(PATTERNS, np.mean([there, back], 0).tolist(), strict=True))
    rate, busy = means[best := max(means, key=means.__getitem__)]
    return DriveRate(rate, best.request_bytes, best.depth, busy + _checksum_seconds(buffers))


def probe_writes(path: Path) -> DriveRate:
    """Fills the empty file twice, as a run overwrites its state, and times the second turn."""
    buffer = Arena(_READ_BYTES)
    buffer.view(_READ_BYTES)[:] = os.urandom(_READ_BYTES)
    with closing(WrittenFile(path, ReadPattern())) as file:

        def write(worker: int) -> int:
            offsets = range(0, PROBE_BYTES, _READ_BYTES)[worker::_READERS]
            for offset in offsets:
                file.write(buffer.address, _READ_BYTES, offset)
            file.sync()
            return len(offsets) * _READ_BYTES

        _transfer(write)
        rate, busy = _transfer(write)
    return DriveRate(rate, _READ_BYTES, _READERS, busy + _checksum_seconds(buffer))


def _transfer(move: Callable[[int], int]) -> tuple[float, float]:
    """The bytes a second that workers move together, and the CPU's seconds for each byte."""
    start, busy = time.perf_counter(), time.process_time()
    with ThreadPoolExecutor(_READERS) as pool:
        size = sum(pool.map(move, range(_READERS)))
    return size / (time.perf_counter() - start), (time.process_time() - busy) / size


def _checksum_seconds(buffer: Arena) -> float:
    return typical_seconds(partial(checksum, buffer.view()), 0) / buffer.size


def write_probe_file(path: Path) -> None:
    noise = os.urandom(MIB)  # Some drives read zeros faster than data.
    with path.open("wb") as file:
        for _ in range(PROBE_BYTES // MIB):
            file.write(noise)
        file.flush()
        os.fdatasync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def typical_seconds(work: Callable[[], object], share: float = 1) -> float:
    """The median, over that share of TIMED_SECONDS."""
    return median_high(timings(work, share * TIMED_SECONDS))


def timings(work: Callable[[], object], seconds: float) -> list[float]:
    times, end = list[float](), time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return times
