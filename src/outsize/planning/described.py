"""The rates that the kernels should reach on described hardware."""

from pathlib import Path

from outsize._native import PANEL_ROWS
from outsize.formats.gguf_blocks import BLOCKS
from outsize.formats.layouts import COMPRESSED, FP8, MXFP4, Format
from outsize.memory.drive import ReadPattern
from outsize.planning.hardware import GpuHardware, Hardware
from outsize.planning.probe import PROBE_BYTES, ComputeRates, DriveRate
from outsize.planning.profile import HardwareProfile
from outsize.system.processor import Processor

# The shares of a processor's limits that matmul reaches, as `outsize bench` measures them.
READ_SHARE = 0.9
FLOAT_SHARE = 0.7
BYTE_SHARE = 0.55
# With one token, a value takes as long as this many operations, which may be slower than memory.
PLAIN_OPERATIONS, CODED_OPERATIONS = 4, 18
# These are aims, which no GPU has confirmed.
GPU_READ_SHARE, GPU_FLOAT_SHARE = 0.8, 0.6


class DescribedProfile(HardwareProfile):
    def __init__(self, cache_root: Path, hardware: Hardware) -> None:
        super().__init__(cache_root)
        self._hardware = hardware

    def compute(self, processor: Processor, format: Format, spare_bytes: int) -> ComputeRates:
        hardware = self._hardware
        peak = hardware.byte_rate if format.quantised else hardware.float_rate
        operations = (BYTE_SHARE if format.quantised else FLOAT_SHARE) * (peak or 0)
        reading = READ_SHARE * (hardware.memory_rate or 0)
        if not (operations and reading):
            own = super().compute(
                Processor.detect() if hardware.cores else processor, format, spare_bytes
            )
            operations, reading = (
                operations or own.operations_per_second,
                reading or own.bytes_per_second,
            )
        if peak:
            each = (
                CODED_OPERATIONS
                if format in (COMPRESSED, FP8, MXFP4, *BLOCKS)
                else PLAIN_OPERATIONS
            )
            reading = min(
                reading, peak / each * format.block_bytes / (PANEL_ROWS * format.block_columns)
            )
        return ComputeRates(reading, operations, PROBE_BYTES)

    def drive(self, weights_file: Path) -> DriveRate:
        rate = self._hardware.read_rate
        return _drive(rate) if rate else super().drive(weights_file)

    def drive_writes(self, place: Path) -> DriveRate:
        rate = self._hardware.write_rate
        return _drive(rate) if rate else super().drive_writes(place)

    def free_memory(self) -> int:
        return self._hardware.ram or super().free_memory()

    def free_disk(self, place: Path) -> int:
        return self._hardware.disk or super().free_disk(place)


def gpu_rates(gpu: GpuHardware) -> ComputeRates:
    return ComputeRates(
        GPU_READ_SHARE * gpu.memory_rate, GPU_FLOAT_SHARE * gpu.float_rate, PROBE_BYTES
    )


def _drive(rate: float) -> DriveRate:
    return DriveRate(rate, ReadPattern.request_bytes, ReadPattern.depth)
