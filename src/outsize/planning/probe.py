"""Measures a CPU, a GPU, its bus and a drive, with the code that will use them."""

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
import torch
from torch import Tensor

from outsize._native import BLOCKED_TOKENS, PAGE_TOKENS, PANEL_ROWS, AttentionShape, Cpu
from outsize.formats.layouts import F16, F32, Format
from outsize.gpu.device import Device
from outsize.kernels.cpu import CpuKernels
from outsize.kernels.interface import Kernels
from outsize.kernels.types import Matrix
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
_FILL = 0x3C  # Bytes of it make an ordinary number in every format.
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
class BusRate:
    """The speed of copies from pinned RAM to a GPU."""

    bytes_per_second: float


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
    """Uses `probe_bytes` of memory for weights, and 2 MiB more."""
    cpu, weights = processor.start(), Arena(probe_bytes)
    weights.tensor().numpy().fill(_FILL)
    size = format.matrix_bytes(_SLAB_ROWS, _COLUMNS)
    if format.compresses:
        size = _fill_compressed(cpu, weights)
    slabs = range(weights.address, weights.address + probe_bytes - size + 1, size)
    matrix = Matrix(format, len(slabs) * _SLAB_ROWS, _COLUMNS, _SLAB_ROWS, slabs)
    rates = _matmul_rates(CpuKernels(cpu), matrix, Arena(2 * MIB).tensor(), 128)
    return ComputeRates(*rates, probe_bytes)


def probe_gpu(device: Device, kernels: Kernels, format: Format, probe_bytes: int) -> ComputeRates:
    """Uses `probe_bytes` of the device's memory for weights, and 24 MiB more."""
    weights, columns = device.allocate(probe_bytes).fill_(_FILL), 2 * _COLUMNS
    rows = probe_bytes // format.matrix_bytes(PANEL_ROWS, columns) * PANEL_ROWS
    matrix = Matrix(format, rows, columns, rows, [weights.data_ptr()])
    rates = _matmul_rates(kernels, matrix, device.allocate(24 * MIB).zero_(), 512, device)
    return ComputeRates(*rates, probe_bytes)


def _matmul_rates(
    kernels: Kernels, matrix: Matrix, zeros: Tensor, many: int, device: Device | None = None
) -> tuple[float, float]:
    """Bytes a second for one token, and operations for `many`. Zeros need no preparing."""
    format, columns = matrix.format, matrix.columns
    x, out = zeros.view(torch.float32).tensor_split([many * columns])

    def rows_per_second(tokens: int) -> float:
        rows = min(matrix.rows, len(out) // tokens)
        inputs, result = x.view(-1, columns)[:tokens], out[: tokens * rows].view(-1, rows)
        prepared = x.data_ptr() * bool(device or format.takes_int8 or tokens < BLOCKED_TOKENS)
        pairs = [(matrix._replace(rows=rows), result)]

        def multiply() -> None:
            kernels.matmul(inputs, prepared, pairs)
            if device:
                device.compute.mark().wait()

        multiply()  # On a GPU, the first call compiles.
        return rows / typical_seconds(multiply)

    row_bytes = format.matrix_bytes(PANEL_ROWS, columns) / PANEL_ROWS
    return row_bytes * rows_per_second(1), 2 * many * columns * rows_per_second(many)


def probe_overheads(processor: Processor) -> Overheads:
    """Times a usual layer's attention for a prompt, and matmuls too small to take any time."""
    cpu, tokens, heads, cache = processor.start(), 256, 16, KVCache(4, 64)
    page_bytes, size = PageLayout([cache], F16).page_bytes, 4 * tokens * heads * cache.head_dim
    zeros, out, pages = Arena(size), Arena(size), Arena(tokens // PAGE_TOKENS * page_bytes)
    counting = np.arange(tokens, dtype=np.int32).ctypes  # The positions, and the page table.
    shape = AttentionShape(heads, cache.kv_heads, cache.head_dim, cache.head_dim, F16.code, 0, 1)
    rows = *[zeros.address] * 3, out.address, 0, counting.data, zeros.address
    attend = partial(
        cpu.attention, shape, 0, tokens, rows, counting.data, pages.address, page_bytes, 0, tokens,
        0, (0, 0, 0),
    )  # fmt: skip
    kind = F32.code, F32.activations
    target = *kind, [zeros.address], _SLAB_ROWS, _SLAB_ROWS, 0, out.address, _SLAB_ROWS, None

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


def probe_bus(device: Device) -> BusRate:
    source, destination = Arena(_READ_BYTES), device.allocate(_READ_BYTES)

    def copy() -> None:
        for _ in range(8):
            device.uploads.copy(destination.data_ptr(), source.address, _READ_BYTES)
        device.uploads.mark().wait()

    with device.pinned(source.tensor()):
        return BusRate(8 * _READ_BYTES / typical_seconds(copy))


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
