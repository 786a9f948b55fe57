"""Measures a GPU and its bus, with the code that will use them."""

from dataclasses import dataclass

import torch

from outsize.formats.layouts import Format
from outsize.gpu.device import Device
from outsize.gpu.interface import Kernels, Matrix
from outsize.memory.arena import Arena
from outsize.planning.probe import ComputeRates, typical_seconds
from outsize.system.sizes import MIB

_COLUMNS, _TOKENS, _COPY_BYTES = 4096, 512, 8 * MIB


@dataclass(frozen=True)
class BusRate:
    bytes_per_second: float


def probe_gpu(device: Device, kernels: Kernels, format: Format, probe_bytes: int) -> ComputeRates:
    """Uses `probe_bytes` of the device's memory for weights, and 24 MiB more."""
    weights = device.allocate(probe_bytes).fill_(0x3C)  # An ordinary number in every format.
    x, out = (
        device.allocate(24 * MIB).zero_().view(torch.float32).tensor_split([_TOKENS * _COLUMNS])
    )

    def seconds(tokens: int, rows: int) -> float:
        def multiply() -> None:
            matrix = Matrix(format, rows, _COLUMNS, rows, [weights.data_ptr()])
            inputs = x.view(-1, _COLUMNS)[:tokens]  # Zeros, which need no preparing.
            kernels.matmul(inputs, matrix, out[: tokens * rows].view(-1, rows), 0, True)
            device.compute.mark().wait()

        multiply()  # The first call compiles.
        return typical_seconds(multiply)

    rows = probe_bytes // format.matrix_bytes(16, _COLUMNS) * 16
    few = min(rows, len(out) // _TOKENS)
    read = format.matrix_bytes(rows, _COLUMNS) / seconds(1, rows)
    return ComputeRates(read, 2 * _TOKENS * few * _COLUMNS / seconds(_TOKENS, few), probe_bytes)


def probe_bus(device: Device) -> BusRate:
    source, destination = Arena(_COPY_BYTES), device.allocate(_COPY_BYTES)

    def copy() -> None:
        for _ in range(8):
            device.uploads.copy(destination.data_ptr(), source.address, _COPY_BYTES)
        device.uploads.mark().wait()

    with device.pinned(source.tensor()):
        return BusRate(8 * _COPY_BYTES / typical_seconds(copy))
