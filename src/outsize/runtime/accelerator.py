"""A model's GPU: checked when it is first met, and then opened under a Plan."""

from collections.abc import Collection, Sequence

from outsize import _native
from outsize.checkpoint.cache import Cache
from outsize.formats.layouts import BF16, COMPRESSED, F16, F32, FORMATS, Q4Z, Q8, Format
from outsize.gpu import cuda
from outsize.gpu.bus import Bus
from outsize.gpu.case_inputs import Case
from outsize.gpu.cases import cases
from outsize.gpu.device import NUMERICS
from outsize.gpu.gradient_cases import factor_cases, gradient_cases
from outsize.gpu.recurrent_cases import recurrent_cases
from outsize.gpu.sparse_cases import sparse_cases
from outsize.gpu.trust import check, trusted_kernels
from outsize.gpu.tuner import read_tiles
from outsize.memory.weight import Role
from outsize.models.model import Model
from outsize.ops.compute import Gpu
from outsize.ops.elementwise import FUNCTIONS
from outsize.planning.described import gpu_rates
from outsize.planning.hardware import GpuHardware
from outsize.planning.probe import ComputeRates
from outsize.planning.profile import HardwareProfile
from outsize.reporting.progress import log
from outsize.runtime.model_problems import SHAPED_KERNELS, model_cases, recurrent_layers
from outsize.runtime.options import Options
from outsize.system.sizes import format_size

DEFAULT_VRAM_SHARE = 0.92


class Accelerator:
    """A GPU whose kernels have been checked. Make it before the process is measured, since the
    driver and the compiler take much RAM."""

    def __init__(
        self,
        models: Sequence[Model],
        options: Options,
        adapted: bool = False,
        training: bool = False,
    ) -> None:
        formats = {w.format for model in models for w in model.weights if w.role is not Role.VECTOR}
        formats = {FORMATS[format.name] for format in formats}  # A GPU rounds in its own way.
        self.device = device = cuda.open_device()
        formats |= {F32} if training else set()  # An adapter's factors.
        formats |= {F32, F16, BF16} if adapted else set()
        formats |= {COMPRESSED} if BF16 in formats else set()  # The plan may yet choose it.
        checks = cases(formats, [options.kv_format], FUNCTIONS)
        if training:
            checks += gradient_cases(formats, [options.kv_format], FUNCTIONS)
        else:  # The model's own shapes, below, take the place of these.
            checks = [each for each in checks if each.kernel not in SHAPED_KERNELS]
            checks += factor_cases() if adapted else []
        checks += model_cases(models, options.kv_format)
        checks += recurrent_cases(training, recurrent_layers(models))
        if any(trace.is_sparse for model in models for trace in model.sizing.blocks):
            checks += sparse_cases([options.kv_format], training)
        tiles = None if options.portable_math else read_tiles(Cache(options.cache_dir).root, device)
        self.kernels, replaced = trusted_kernels(device, checks, options.portable_math, tiles)
        self._kv_format = options.kv_format
        self._label = device.name + ", portable" * options.portable_math
        self.numerics = f"{NUMERICS}, {self._label}, {replaced}"
        self.is_whole = not replaced  # The reference's kernels cannot be recorded.
        self.is_coherent = device.is_coherent and self.is_whole  # Nor can they read RAM.
        self.name, self.vram = device.name, _budget(options, device.free_bytes())

    def can_run(self, draft: Model) -> bool:
        """Checks the kernels for a draft that the plan has chosen since, or for a tower."""
        tables = {FORMATS[w.format.name] for w, _ in draft.kinds if w.role is Role.EMBEDDING}
        checks = [each for each in cases(tables, [], FUNCTIONS) if each.kernel == "embed"]
        verdicts = check(self.device, self.kernels, checks + model_cases([draft], self._kv_format))
        return not any(each.fault for each in verdicts)

    def rates(self, profile: HardwareProfile, format: Format, spare_bytes: int) -> ComputeRates:
        return profile.gpu(self.device, self.kernels, format, spare_bytes, self._label)

    def bus_rate(self, profile: HardwareProfile) -> float:
        return profile.bus(self.device).bytes_per_second

    def open(self, buffers: int, buffer_bytes: int, cpu: _native.Cpu) -> Gpu:
        link = Bus(self.device, self.kernels, buffers, buffer_bytes)
        return Gpu(self.device, self.kernels, link, cpu)


class DescribedAccelerator(Accelerator):
    """A GPU from a hardware file. It can be planned for, but not opened."""

    def __init__(self, gpu: GpuHardware, options: Options) -> None:
        self.name, self.vram, self._gpu = gpu.name, _budget(options, gpu.vram), gpu
        self.is_coherent = gpu.coherent

    def can_run(self, draft: Model) -> bool:
        return True

    def rates(self, profile: HardwareProfile, format: Format, spare_bytes: int) -> ComputeRates:
        return gpu_rates(self._gpu)

    def bus_rate(self, profile: HardwareProfile) -> float:
        return self._gpu.bus_rate


def find_accelerator(
    models: Sequence[Model], options: Options, adapted: bool = False, training: bool = False
) -> Accelerator:
    if options.hardware and options.hardware.gpu:
        return DescribedAccelerator(options.hardware.gpu, options)
    return Accelerator(models, options, adapted, training)


def all_cases(formats: Collection[Format] = FORMATS.values()) -> list[Case]:
    """The checks of every kernel, with weights in those formats."""
    arguments = formats, [F16, F32, Q8], FUNCTIONS
    stateful = recurrent_cases(training=True) + sparse_cases(arguments[1], training=True)
    return cases(*arguments) + gradient_cases(*arguments) + stateful


def usual_cases() -> list[Case]:
    """Every kernel, and every format's unpacking. All of `all_cases` would take long to compile."""
    usual = COMPRESSED, F32, Q4Z
    others = cases([each for each in FORMATS.values() if each not in (BF16, *usual)], [], FUNCTIONS)
    return all_cases(usual) + [each for each in others if each.kernel == "embed"]


def _budget(options: Options, free: int) -> int:
    if options.vram and (options.vram <= free or options.any_vram):
        return options.vram
    vram = int(DEFAULT_VRAM_SHARE * free)
    if options.vram:
        log.warning(
            "Only %s of the GPU's memory is free: using %s.", *map(format_size, (free, vram))
        )
    return vram
