"""A machine that is described in a file. What the file leaves out is as on this machine."""

import json
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from outsize.errors import InputError, ModelError
from outsize.ranks.launch import MAX_RANKS
from outsize.system.files import read_text
from outsize.system.processor import MAX_THREADS
from outsize.system.sizes import KIB, format_size, parse_size

MAX_FILE_BYTES = 64 * KIB
# Each key's field, and the unit of a rate.
_MACHINE = {
    "name": ("name", 0),
    "cores": ("cores", 0),
    "ram": ("ram", 0),
    "disk": ("disk", 0),
    "memory_gb_s": ("memory_rate", 1e9),
    "fp32_gflops": ("float_rate", 1e9),
    "int8_gops": ("byte_rate", 1e9),
    "drive_read_gb_s": ("read_rate", 1e9),
    "drive_write_gb_s": ("write_rate", 1e9),
}
_LINK = {"link_gb_s": ("rate", 1e9), "link_latency_us": ("latency", 1e-6)}
_GPU = {
    "name": ("name", 0),
    "vram": ("vram", 0),
    "memory_gb_s": ("memory_rate", 1e9),
    "bf16_tflops": ("float_rate", 1e12),
    "bus_gb_s": ("bus_rate", 1e9),
}


class Interconnect(NamedTuple):
    """The link between two ranks."""

    latency: float
    rate: float


@dataclass(frozen=True)
class GpuHardware:
    """A described GPU."""

    vram: int
    memory_rate: float
    float_rate: float
    bus_rate: float
    name: str = "The described GPU"


@dataclass(frozen=True)
class Hardware:
    """A described machine. Rates are its limits, in bytes or operations a second."""

    name: str | None = None
    cores: int | None = None
    ram: int | None = None
    disk: int | None = None
    memory_rate: float | None = None
    float_rate: float | None = None
    byte_rate: float | None = None
    read_rate: float | None = None
    write_rate: float | None = None
    gpu: GpuHardware | None = None


def read_hardware(path: Path) -> Hardware:
    return _machine(_read(path), path, str(path))


def read_cluster(path: Path) -> tuple[list[Hardware], Interconnect]:
    given, machines = _read(path), []
    tables = given.pop("rank", None)
    if not (isinstance(tables, list) and all(isinstance(table, dict) for table in tables)):
        raise InputError(f"{path} has no [[rank]] tables. See examples/cluster.toml.")
    for number, table in enumerate(tables, 1):
        own, place = _folded(table, path), f"{path}, [[rank]] {number}"
        if type(count := own.pop("count", 1)) is not int or not 1 <= count <= MAX_RANKS:
            raise InputError(f"{place}: count must be from 1 to {MAX_RANKS}, not {count!r}.")
        machines += [_machine(own, path, place)] * count
    if not 2 <= len(machines) <= MAX_RANKS:
        raise InputError(f"{path} must have from 2 to {MAX_RANKS} ranks, not {len(machines)}.")
    if len(link := _fields(given, _LINK, str(path))) < len(_LINK):
        raise InputError(f"{path} needs {' and '.join(_LINK)}, before its first [[rank]].")
    return machines, Interconnect(**link)


def _read(path: Path) -> dict[str, Any]:
    try:
        if path.is_file() and path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_FILE_BYTES // KIB} KiB.")
        return _folded(
            tomllib.loads(read_text(path).replace("\r\n", "\n").replace("\r", "\n")), path
        )
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. `outsize doctor --toml` prints an example."
        ) from error
    except ModelError as error:
        raise InputError(str(error)) from error


def _machine(given: dict[str, Any], path: Path, place: str) -> Hardware:
    if (gpu := given.pop("gpu", None)) is not None:
        fields = _fields(
            _folded(gpu, path) if isinstance(gpu, dict) else {}, _GPU, f"{place}, [gpu]"
        )
        if missing := [key for key, (field, _) in _GPU.items() if field not in {"name", *fields}]:
            raise InputError(f"{place}: its [gpu] table lacks {', '.join(missing)}. Add that.")
        gpu = GpuHardware(**fields)
    return Hardware(**_fields(given, _MACHINE, place), gpu=gpu)


def write_hardware(hardware: Hardware) -> str:
    """Without its GPU."""
    lines = []
    for key, (field, unit) in _MACHINE.items():
        value = getattr(hardware, field)
        if key in ("ram", "disk"):
            value = format_size(value)
        elif unit:
            value = float(f"{value / unit:.3g}")
        lines.append(f"{key} = {json.dumps(value)}")
    return "\n".join(lines)


def _folded(table: dict[str, Any], path: Path) -> dict[str, Any]:
    folded = {key.lower().replace("-", "_"): value for key, value in table.items()}
    if len(folded) < len(table):
        raise InputError(f"{path} gives a key twice, in two spellings. Remove one.")
    return folded


def _fields(
    given: dict[str, Any], keys: dict[str, tuple[str, float]], place: str
) -> dict[str, Any]:
    fields = {}
    for key, value in given.items():
        if key not in keys:
            raise InputError(f"{place}: {key!r} is not one of {', '.join(keys)}.")
        field, unit = keys[key]
        if key in ("ram", "disk", "vram"):
            value = parse_size(str(value), f"{place}: {key}")
        elif key == "cores" and (type(value) is not int or not 1 <= value <= MAX_THREADS):
            raise InputError(f"{place}: cores must be from 1 to {MAX_THREADS}, not {value!r}.")
        elif unit and (type(value) not in (int, float) or not 1e-3 <= value <= 1e7):
            raise InputError(
                f"{place}: {key} must be a number from 0.001 to 10,000,000, not {value!r}."
            )
        fields[field] = value * unit if unit else str(value) if key == "name" else value
    return fields
