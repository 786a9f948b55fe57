"""The rates that the kernels should reach on described hardware."""

from collections.abc import Callable

from outsize.formats.layouts import Format
from outsize.planning.hardware import GpuHardware, Hardware
from outsize.planning.probe import PROBE_BYTES, ComputeRates

# A machine that is only described cannot be probed, so these are assumed of it. First, the shares
# of a processor's limits that matmul reaches, which `outsize bench` measures on a real one.
READ_SHARE = 0.9
FLOAT_SHARE = 0.7
BYTE_SHARE = 0.55
# With one token, a value takes as long as this many operations, which may be slower than memory.
PLAIN_OPERATIONS, CODED_OPERATIONS = 4, 18
# These are aims, which no GPU has confirmed.
GPU_READ_SHARE, GPU_FLOAT_SHARE = 0.8, 0.6


def cpu_rates(
    hardware: Hardware, format: Format, measure: Callable[[], ComputeRates]
) -> ComputeRates:
    """`measure` gives this machine's, for what the description leaves out."""
    peak = hardware.byte_rate if format.takes_int8 else hardware.float_rate
    memory = hardware.memory_rate
    reading = READ_SHARE * memory if memory else measure().bytes_per_second
    if not peak:
        return ComputeRates(reading, measure().operations_per_second, PROBE_BYTES)
    values = peak / (PLAIN_OPERATIONS if format.dtype or format.takes_int8 else CODED_OPERATIONS)
    operations = (BYTE_SHARE if format.takes_int8 else FLOAT_SHARE) * peak
    return ComputeRates(min(reading, values * format.bits / 8), operations, PROBE_BYTES)


def gpu_rates(gpu: GpuHardware) -> ComputeRates:
    return ComputeRates(
        GPU_READ_SHARE * gpu.memory_rate, GPU_FLOAT_SHARE * gpu.float_rate, PROBE_BYTES
    )
