"""`--device auto`: whether a model runs on the GPU."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from outsize.errors import BudgetError, OutsizeError
from outsize.gpu import cuda
from outsize.reporting.progress import log
from outsize.runtime.accelerator import Accelerator
from outsize.runtime.model_files import ModelFiles
from outsize.system.sizes import MIB, format_size

DRIVER_BYTES = 1024 * MIB  # An estimate of what CUDA's libraries and Triton hold in RAM.
SMALLEST_BYTES = 32 * MIB  # For a smaller model, starting a GPU takes longer than it could save.


def choose_gpu(
    files: ModelFiles,
    find: Callable[[], Accelerator],
    seconds: Callable[[Accelerator | None], float],
    compares: bool = True,
) -> Accelerator | None:
    """The GPU, if it passes its check and, where this `compares`, is predicted to take fewer
    `seconds` than the CPU. It settles `files.options`, which are a device's while it is timed."""
    chooses, on_cpu = files.options.chooses_device, replace(files.options, chooses_device=False)
    files.options = on_cpu
    if not (chooses and cuda.is_present()):
        return None
    if compares and files.model.total_held(lambda weight: weight.size) < SMALLEST_BYTES:
        return None

    def decline(reason: object) -> Accelerator | None:
        files.options = on_cpu
        log.warning("Using the CPU, and not the GPU. %s", reason)
        return None

    # The driver never hands its RAM back, and the CPU may yet need as much again.
    if (budget := files.budget()).ram - budget.process_bytes < 2 * DRIVER_BYTES:
        least = format_size(budget.process_bytes + 2 * DRIVER_BYTES)
        return decline(f"Its driver is tried only with {least} of RAM, or with --device cuda.")
    files.options = on_gpu = replace(on_cpu, placement="gpu")
    try:
        gpu = find()
    except (OutsizeError, RuntimeError) as error:  # The second is PyTorch's, for a busy GPU.
        return decline(str(error).strip().partition("\n")[0])
    if not gpu.is_whole:
        return decline("One of its kernels failed the check. `outsize doctor` has the details.")
    try:
        own = seconds(gpu)
    except BudgetError as error:
        return decline(error)
    files.options, others = on_cpu, math.inf
    with suppress(BudgetError):  # Then only the GPU has room.
        others = seconds(None) if compares else others
    if others <= own:
        log.info("Using the CPU, which is predicted to be faster than the %s alone.", gpu.name)
        return None
    files.options = on_gpu
    log.info("Using the %s. --device cpu leaves it out.", gpu.name)
    return gpu
