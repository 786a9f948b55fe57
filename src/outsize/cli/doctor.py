"""`outsize doctor`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from outsize.cli.options import CacheDir
from outsize.errors import InputError
from outsize.reporting.terminal import table
from outsize.system.sizes import MIB, format_size

if TYPE_CHECKING:
    from outsize.formats.layouts import Format
    from outsize.planning.probe import ComputeRates
    from outsize.planning.profile import HardwareProfile

_FAILED = "FAILED: it "


def doctor(
    cache_dir: CacheDir = None,
    toml: Annotated[
        bool, typer.Option("--toml", help="Describe the machine for `plan --hardware`.")
    ] = False,
) -> None:
    """Show the hardware and its measured rates, and check each kernel."""
    from outsize import _native
    from outsize.checkpoint.cache import Cache
    from outsize.checkpoint.manifest import WEIGHTS_FILE
    from outsize.formats.layouts import BF16, Q8
    from outsize.memory.usage import available_bytes
    from outsize.planning.hardware import Hardware, write_hardware
    from outsize.planning.limits import probe_limits
    from outsize.planning.profile import HardwareProfile, processor_name
    from outsize.system.processor import Processor

    root, processor, free = Cache(cache_dir).root, Processor.detect(), available_bytes()
    profile, limits = HardwareProfile(root), probe_limits(processor, free // 2)
    drive = profile.drive(root / WEIGHTS_FILE).bytes_per_second
    if toml:
        sizes = processor.threads, free, profile.free_disk(root)
        rates = limits.bytes_per_second, limits.float_operations, limits.byte_operations, drive
        writes = profile.drive_writes(root).bytes_per_second
        print(write_hardware(Hardware(processor_name(), *sizes, *rates, writes)))
        return
    kernels = "give the bits of plain C++"
    if processor.start().fingerprints() != _native.Cpu("portable", 1).fingerprints():
        kernels = _FAILED + "differs from plain C++. Set OUTSIZE_ISA=portable"
    peaks = f"{limits.float_operations / 1e9:,.0f} Gop/s in fp32, "
    peaks += f"{limits.byte_operations / 1e9:,.0f} in int8"
    rows = [
        ["Processor", f"{processor_name()}, {processor.threads} threads, {processor.isa}"],
        ["  kernels", kernels],
        ["  limits", f"{limits.bytes_per_second / 1e9:.0f} GB/s, {peaks}"],
        *(_rates_row(each, profile.compute(processor, each, free // 2)) for each in (BF16, Q8)),
        ["Memory", f"{format_size(free)} available"],
        ["Drive", f"{drive / 1e9:.1f} GB/s, under {root}"],
        *_gpu_rows(profile),
    ]
    print(table(rows))
    if any(text.startswith(_FAILED) for _, text in rows):
        raise typer.Exit(1)


def _gpu_rows(profile: "HardwareProfile") -> Iterator[list[str]]:
    from outsize.formats.layouts import BF16, Q8
    from outsize.gpu import cuda
    from outsize.gpu.trust import check
    from outsize.runtime.accelerator import usual_cases

    try:
        device = cuda.open_device()
        kernels = device.kernels()
    except InputError as refusal:
        yield ["GPU", f"none in use. {refusal}"]
        return
    yield ["GPU", f"{device.name}, {format_size(free := device.free_bytes())} free"]
    yield ["  bus", f"{profile.bus(device).bytes_per_second / 1e9:.1f} GB/s"]
    verdicts = check(device, kernels, usual_cases())
    if not any(each.fault for each in verdicts if each.case.kernel == "matmul"):
        for format in BF16, Q8:
            yield _rates_row(format, profile.gpu(device, kernels, format, free - 64 * MIB))
    for case, error, fault in verdicts:
        outcome = _FAILED + fault if fault else f"passed, within {error:.0e}"
        yield [f"  {case.kernel} {case.label}".rstrip(), outcome]


def _rates_row(format: "Format", rates: "ComputeRates") -> list[str]:
    one, many = rates.bytes_per_second / 1e9, rates.operations_per_second / 1e9
    return [f"  {format.name}", f"{one:.0f} GB/s for one token, {many:,.0f} Gop/s for many"]
