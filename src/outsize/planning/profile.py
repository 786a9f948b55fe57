"""The machine's measured rates, kept in the cache folder so that each is probed once."""

import json
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from outsize.errors import ModelError
from outsize.formats.layouts import Format
from outsize.gpu.device import Device
from outsize.gpu.interface import Kernels
from outsize.memory import usage
from outsize.planning import probe
from outsize.planning.gpu_probe import BusRate, probe_bus, probe_gpu
from outsize.planning.probe import ComputeRates, DriveRate
from outsize.system.files import nearest_existing, read_json, write_atomically
from outsize.system.processor import Processor
from outsize.system.sizes import MIB

VERSION = 1
PROFILE_FILE = "hardware.json"

_Rates = TypeVar("_Rates", ComputeRates, DriveRate, BusRate)


class HardwareProfile:
    def __init__(self, cache_root: Path) -> None:
        self._path = cache_root / PROFILE_FILE

    def free_memory(self) -> int:
        """With what this process holds already."""
        return usage.available_bytes() + usage.process_bytes()

    def free_disk(self, place: Path) -> int:
        return shutil.disk_usage(nearest_existing(place)).free

    def compute(self, processor: Processor, format: Format, spare_bytes: int) -> ComputeRates:
        size = max(2 * MIB, min(probe.PROBE_BYTES, spare_bytes // (32 * MIB) * 32 * MIB))
        key = f"{processor_name()}, {processor.isa} x {processor.threads}, {format.name}"
        # A probe that a small budget cuts short may measure the cache, so it is kept apart, and is
        # not worth making once a whole one is known.
        return self._known(f"{key}, {probe.PROBE_BYTES}", ComputeRates) or self._recall(
            f"{key}, {size}", ComputeRates, lambda: probe.probe_compute(processor, format, size)
        )

    def gpu(
        self, device: Device, kernels: Kernels, format: Format, spare_bytes: int, label: str = ""
    ) -> ComputeRates:
        size = max(2 * MIB, min(2 * probe.PROBE_BYTES, spare_bytes // (32 * MIB) * 32 * MIB))
        key = f"{label or device.name}, {format.name}, {size}"
        return self._recall(key, ComputeRates, lambda: probe_gpu(device, kernels, format, size))

    def bus(self, device: Device) -> BusRate:
        key = f"{processor_name()}, bus to {device.name}"
        return self._recall(key, BusRate, lambda: probe_bus(device))

    def drive(self, weights_file: Path) -> DriveRate:
        """Of the drive that holds, or will hold, `weights_file`."""
        folder = nearest_existing(weights_file.parent)

        def measure() -> DriveRate:
            if weights_file.is_file() and weights_file.stat().st_size >= probe.PROBE_BYTES // 4:
                return probe.probe_drive(weights_file)
            with tempfile.NamedTemporaryFile(dir=folder, prefix=".outsize-probe") as scratch:
                probe.write_probe_file(Path(scratch.name))
                return probe.probe_drive(Path(scratch.name))

        return self._recall_drive(folder, "drive", measure)

    def drive_writes(self, place: Path) -> DriveRate:
        folder = nearest_existing(place)

        def measure() -> DriveRate:
            with tempfile.NamedTemporaryFile(dir=folder, prefix=".outsize-probe") as scratch:
                return probe.probe_writes(Path(scratch.name))

        return self._recall_drive(folder, "writes to drive", measure)

    def _recall_drive(self, folder: Path, kind: str, measure: Callable[[], DriveRate]) -> DriveRate:
        key = f"{processor_name()}, {kind} {folder.stat().st_dev}"
        try:
            return self._recall(key, DriveRate, measure)
        except OSError as error:
            raise ModelError(
                f"Cannot measure the drive under {folder}: {error.strerror}."
            ) from error

    def _known(self, key: str, kind: type[_Rates]) -> _Rates | None:
        with suppress(KeyError, TypeError):
            rates = self._read()[key]
            if all(value > 0 for value in rates.values()):
                return kind(**rates)
        return None

    def _recall(self, key: str, kind: type[_Rates], measure: Callable[[], _Rates]) -> _Rates:
        if rates := self._known(key, kind):
            return rates
        rates, known = measure(), self._read()
        with suppress(OSError):  # A read-only cache only costs the probe again.
            self._path.parent.mkdir(parents=True, exist_ok=True)
            stored = {"version": VERSION, "rates": {**known, key: asdict(rates)}}
            write_atomically(self._path, json.dumps(stored, indent=1).encode())
        return rates

    def _read(self) -> dict[str, dict[str, Any]]:
        with suppress(ModelError, KeyError, AttributeError):
            stored = read_json(self._path)
            if stored["version"] == VERSION:
                return {k: rates for k, rates in stored["rates"].items() if isinstance(rates, dict)}
        return {}


def processor_name() -> str:
    """Machines may share a home folder, and so a cache."""
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return "unknown processor"
