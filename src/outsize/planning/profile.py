"""The machine's measured rates, kept in the cache folder so that each is probed once."""

import json
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, fields
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

from outsize.errors import ModelError
from outsize.formats.layouts import Format
from outsize.gpu.device import Device
from outsize.kernels.interface import Kernels
from outsize.memory import usage
from outsize.planning import probe
from outsize.planning.described import cpu_rates
from outsize.planning.hardware import Hardware
from outsize.planning.probe import BusRate, ComputeRates, DriveRate, Overheads
from outsize.system.files import nearest_existing, read_json, write_atomically
from outsize.system.processor import Processor
from outsize.system.sizes import MIB

VERSION = 2  # It adds kinds of entry, and a field to a drive's.
PROFILE_FILE = "hardware.json"

_Rates = TypeVar("_Rates", ComputeRates, DriveRate, BusRate, Overheads)


class HardwareProfile:
    """A machine's rates and free room: as `described`, and otherwise as they are on this one."""

    def __init__(self, cache_root: Path, described: Hardware | None = None) -> None:
        self._path, self._described = cache_root / PROFILE_FILE, described or Hardware()

    def free_memory(self) -> int:
        """With what this process holds already."""
        return self._described.ram or usage.available_bytes() + usage.process_bytes()

    def free_disk(self, place: Path) -> int:
        return self._described.disk or shutil.disk_usage(nearest_existing(place)).free

    def compute(self, processor: Processor, format: Format, spare_bytes: int) -> ComputeRates:
        (processor, key), size = self._own(processor), _probe_bytes(spare_bytes, probe.PROBE_BYTES)

        def measured() -> ComputeRates:
            # A probe that a small budget cuts short may measure the cache, so it is kept apart,
            # and is not worth making once a whole one is known.
            whole = self._known(f"{key}, {format}, {probe.PROBE_BYTES}", ComputeRates)
            measure = partial(probe.probe_compute, processor, format, size)
            return whole or self._recall(f"{key}, {format}, {size}", ComputeRates, measure)

        return cpu_rates(self._described, format, cache(measured))

    def overheads(self, processor: Processor) -> Overheads | None:
        """None for a processor that is described."""
        if self._described.float_rate:
            return None
        processor, key = self._own(processor)
        return self._recall(
            f"{key}, overheads", Overheads, lambda: probe.probe_overheads(processor)
        )

    def gpu(
        self, device: Device, kernels: Kernels, format: Format, spare_bytes: int, label: str = ""
    ) -> ComputeRates:
        size = _probe_bytes(spare_bytes, 2 * probe.PROBE_BYTES)
        key = f"{label or device.name}, {format.name}, {size}"
        return self._recall(
            key, ComputeRates, partial(probe.probe_gpu, device, kernels, format, size)
        )

    def bus(self, device: Device) -> BusRate:
        key = f"{processor_name()}, bus to {device.name}"
        return self._recall(key, BusRate, lambda: probe.probe_bus(device))

    def drive(self, weights_file: Path) -> DriveRate:
        """Of the drive that holds, or will hold, `weights_file`."""

        def measure(folder: Path) -> DriveRate:
            if weights_file.is_file() and weights_file.stat().st_size >= probe.PROBE_BYTES // 4:
                return probe.probe_drive(weights_file)
            with tempfile.NamedTemporaryFile(dir=folder, prefix=".outsize-probe") as scratch:
                probe.write_probe_file(Path(scratch.name))
                return probe.probe_drive(Path(scratch.name))

        return self._drive("drive", self._described.read_rate, weights_file.parent, measure)

    def drive_writes(self, place: Path) -> DriveRate:
        def measure(folder: Path) -> DriveRate:
            with tempfile.NamedTemporaryFile(dir=folder, prefix=".outsize-probe") as scratch:
                return probe.probe_writes(Path(scratch.name))

        return self._drive("writes to drive", self._described.write_rate, place, measure)

    def _drive(
        self, kind: str, described: float | None, place: Path, measure: Callable[[Path], DriveRate]
    ) -> DriveRate:
        if described:
            return DriveRate(described)
        folder = nearest_existing(place)
        key = f"{processor_name()}, {kind} {folder.stat().st_dev}"
        try:
            return self._recall(key, DriveRate, partial(measure, folder))
        except OSError as error:
            raise ModelError(
                f"Cannot measure the drive under {folder}: {error.strerror}."
            ) from error

    def _own(self, processor: Processor) -> tuple[Processor, str]:
        """The one to probe, which cannot have a description's cores, and its key."""
        own = Processor.detect() if self._described.cores else processor
        return own, f"{processor_name()}, {own.isa} x {own.threads}"

    def _known(self, key: str, kind: type[_Rates]) -> _Rates | None:
        with suppress(KeyError, TypeError):
            rates = self._read()[key]
            if all(rates[field.name] > 0 for field in fields(kind)):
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
            if stored["version"] in range(1, VERSION + 1):
                return {k: rates for k, rates in stored["rates"].items() if isinstance(rates, dict)}
        return {}


def _probe_bytes(spare_bytes: int, most: int) -> int:
    """In steps, so that few sizes are ever probed."""
    return max(2 * MIB, min(most, spare_bytes // (32 * MIB) * 32 * MIB))


def processor_name() -> str:
    """Machines may share a home folder, and so a cache."""
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return "unknown processor"
