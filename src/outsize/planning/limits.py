"""What the processor and its memory can do at best, measured with the least code that shows it."""

from dataclasses import dataclass
from functools import partial

from outsize.formats.layouts import BYTES, FLOAT, NIBBLES, Format
from outsize.memory.arena import Arena
from outsize.planning.probe import timings
from outsize.system.processor import Processor
from outsize.system.sizes import GIB

READ_BYTES = GIB  # Far beyond any processor's caches.
# Streams for each thread, and the bytes that it fetches ahead. Machines differ in which is best.
_READINGS = (1, 0), (1, 2048), (4, 0), (4, 2048), (8, 0), (8, 4096)
TIMED_SECONDS = 0.1
_ROUNDS = 200_000


@dataclass(frozen=True)
class Limits:
    """A processor's roofline: the peaks of its memory and of each kind of arithmetic."""

    bytes_per_second: float
    float_operations: float  # These three are for a second.
    byte_operations: float
    nibble_operations: float

    def operations_per_second(self, format: Format) -> float:
        peaks = self.float_operations, self.byte_operations, self.nibble_operations
        return peaks[format.arithmetic]


def probe_limits(processor: Processor, spare_bytes: int) -> Limits:
    return Limits(probe_bandwidth(processor, min(READ_BYTES, spare_bytes)), *probe_peaks(processor))


def probe_peaks(processor: Processor) -> list[float]:
    """Operations a second in registers, for each `Format.arithmetic`."""
    cpu = processor.start()
    spins = (partial(cpu.spin, arithmetic, _ROUNDS) for arithmetic in (FLOAT, BYTES, NIBBLES))
    return [spin() / min(timings(spin, TIMED_SECONDS)) for spin in spins]


def probe_bandwidth(processor: Processor, size: int) -> float:
    """Takes `size` bytes of memory."""
    cpu, buffer = processor.start(), Arena(size)
    cpu.copy(buffer.address, 0, size)
    reads = (partial(cpu.read_memory, buffer.address, size, *reading) for reading in _READINGS)
    return size / min(min(timings(read, TIMED_SECONDS)) for read in reads)
