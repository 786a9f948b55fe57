"""A machine that is described in a file. What the file leaves out is as on this machine."""

import json
import tomllib
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from outsize.errors import InputError, ModelError
from outsize.options.fleet import MAX_REPLICAS
from outsize.options.kinds import integer, optional
from outsize.options.kinds import number as amount
from outsize.ranks.launch import MAX_RANKS
from outsize.system.files import read_text
from outsize.system.processor import MAX_THREADS
from outsize.system.sizes import KIB, format_size, parse_size

MAX_FILE_BYTES = 64 * KIB
MAX_KINDS = 16  # Of machine, in a fleet.
_LINK = {"link_gb_s": ("rate", 1e9), "link_latency_us": ("latency", 1e-6)}
_OPTIONAL = "name", "coherent"  # In a [gpu] table.


def _rate(key: str, unit: float) -> dict[str, Any]:
    """A field's key in the file, and what its number is multiplied by."""
    return {"key": key, "unit": unit}


class Interconnect(NamedTuple):
    """The link between two ranks."""

    latency: float
    rate: float


@dataclass(frozen=True, kw_only=True)
class GpuHardware:
    """A described GPU."""

    name: str = "The described GPU"
    vram: int
    memory_rate: float = field(metadata=_rate("memory_gb_s", 1e9))
    float_rate: float = field(metadata=_rate("bf16_tflops", 1e12))
    bus_rate: float = field(metadata=_rate("bus_gb_s", 1e9))
    coherent: bool = False  # Whether its kernels can read RAM in place.


@dataclass(frozen=True)
class Hardware:
    """A described machine. Rates are its limits, in bytes or operations a second."""

    name: str | None = None
    cores: int | None = None
    ram: int | None = None
    disk: int | None = None
    memory_rate: float | None = field(default=None, metadata=_rate("memory_gb_s", 1e9))
    float_rate: float | None = field(default=None, metadata=_rate("fp32_gflops", 1e9))
    byte_rate: float | None = field(default=None, metadata=_rate("int8_gops", 1e9))
    read_rate: float | None = field(default=None, metadata=_rate("drive_read_gb_s", 1e9))
    write_rate: float | None = field(default=None, metadata=_rate("drive_write_gb_s", 1e9))
    gpu: GpuHardware | None = None


class FleetMachine(NamedTuple):
    """One kind of machine in a fleet, each of which holds a replica."""

    hardware: Hardware
    count: int  # type: ignore[assignment]
    price_per_hour: float | None
    watts: float | None  # During a step, and otherwise.
    idle_watts: float | None


# Each key's field, and the unit of a rate.
_MACHINE, _GPU = (
    {x.metadata.get("key", x.name): (x.name, x.metadata.get("unit", 0)) for x in own}
    for own in (fields(Hardware)[:-1], fields(GpuHardware))
)


def read_hardware(path: Path) -> Hardware:
    return _machine(_read(path), path, str(path))


def read_cluster(path: Path) -> tuple[list[Hardware], Interconnect]:
    given, machines = _read(path), []
    tables = given.pop("rank", None)
    if not (isinstance(tables, list) and all(isinstance(table, dict) for table in tables)):
        raise InputError(f"{path} has no [[rank]] tables. See examples/cluster.toml.")
    for number, table in enumerate(tables, 1):
        own, place = _folded(table, path), f"{path}, [[rank]] {number}"
        count = integer(1, MAX_RANKS).parse(own.pop("count", 1), f"{place}: count")
        machines += [_machine(own, path, place)] * count
    if not 2 <= len(machines) <= MAX_RANKS:
        raise InputError(f"{path} must have from 2 to {MAX_RANKS} ranks, not {len(machines)}.")
    if len(link := _parse(given, _LINK, str(path))) < len(_LINK):
        raise InputError(f"{path} needs {' and '.join(_LINK)}, before its first [[rank]].")
    return machines, Interconnect(**link)


def read_fleet(path: Path) -> list[FleetMachine]:
    given, machines = _read(path), []
    tables = given.pop("machine", None)
    if not (isinstance(tables, list) and tables and all(isinstance(x, dict) for x in tables)):
        raise InputError(f"{path} has no [[machine]] tables. See examples/fleet.toml.")
    if given:
        raise InputError(f"{path}: {next(iter(given))!r} must be within a [[machine]] table.")
    if len(tables) > MAX_KINDS:
        raise InputError(f"{path} has more than {MAX_KINDS} [[machine]] tables. Use `count`.")
    for number, table in enumerate(tables, 1):
        own, place = _folded(table, path), f"{path}, [[machine]] {number}"
        count = integer(1, MAX_REPLICAS).parse(own.pop("count", 1), f"{place}: count")
        price, watts, idle = (
            optional(amount(0, 10**7)).parse(own.pop(key, None), f"{place}: {key}")
            for key in ("price_per_hour", "watts", "idle_watts")
        )
        if idle is not None and (watts is None or idle > watts):
            raise InputError(f"{place}: idle_watts needs `watts` too, which must be no less.")
        hardware = _machine({"name": f"Machine {number}"} | own, path, place)
        machines.append(
            FleetMachine(hardware, count, price, watts, watts if idle is None else idle)
        )
    if sum(each.count for each in machines) > MAX_REPLICAS:
        raise InputError(f"{path} has more than {MAX_REPLICAS:,} machines.")
    return machines


def _read(path: Path) -> dict[str, Any]:
    try:
        if path.is_file() and path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_FILE_BYTES // KIB} KiB.")
        text = read_text(path).replace("\r\n", "\n").replace("\r", "\n")
        return _folded(tomllib.loads(text), path)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. `outsize doctor --toml` prints an example."
        ) from error
    except ModelError as error:
        raise InputError(str(error)) from error


def _machine(given: dict[str, Any], path: Path, place: str) -> Hardware:
    if (gpu := given.pop("gpu", None)) is not None:
        own = _parse(_folded(gpu, path) if isinstance(gpu, dict) else {}, _GPU, f"{place}, [gpu]")
        if missing := [key for key, (name, _) in _GPU.items() if name not in {*_OPTIONAL, *own}]:
            raise InputError(f"{place}: its [gpu] table lacks {', '.join(missing)}. Add that.")
        gpu = GpuHardware(**own)
    return Hardware(**_parse(given, _MACHINE, place), gpu=gpu)


def write_hardware(hardware: Hardware) -> str:
    """Without its GPU."""
    lines = []
    for key, (name, unit) in _MACHINE.items():
        value = getattr(hardware, name)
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


def _parse(given: dict[str, Any], keys: dict[str, tuple[str, float]], place: str) -> dict[str, Any]:
    parsed = {}
    for key, value in given.items():
        if key not in keys:
            raise InputError(f"{place}: {key!r} is not one of {', '.join(keys)}.")
        name, unit = keys[key]
        if key in ("ram", "disk", "vram"):
            value = parse_size(str(value), f"{place}: {key}")
        elif key == "cores":
            value = integer(1, MAX_THREADS).parse(value, f"{place}: cores")
        elif key == "coherent" and not isinstance(value, bool):
            raise InputError(f"{place}: coherent must be true or false, not {value!r}.")
        elif unit and (type(value) not in (int, float) or not 1e-3 <= value <= 1e7):
            raise InputError(
                f"{place}: {key} must be a number from 0.001 to 10,000,000, not {value!r}."
            )
        parsed[name] = value * unit if unit else str(value) if key == "name" else value
    return parsed
