"""A model's GPU: checked when it is first met, and then opened under a Plan."""

from collections.abc import Sequence

from outsize import _native
from outsize.formats.layouts import BF16, COMPRESSED, F16, F32, Format
from outsize.gpu import cuda
from outsize.gpu.cases import cases
from outsize.gpu.link import Link
from outsize.gpu.trust import trusted_kernels
from outsize.memory.weight import Role, Weight
from outsize.ops.gpu import Gpu
from outsize.planning.planner import GpuShare
from outsize.progress import log
from outsize.sizes import format_size

DEFAULT_VRAM_SHARE = 0.92
NUMERICS = "gpu 1"  # Change it with any bit of the arithmetic: KV pages on disk depend on it.


class Accelerator:
    """Make it before the process is measured, since the driver and the compiler take much RAM."""

    def __init__(
        self, weights: Sequence[Weight], kv_format: Format, vram: int | None, adapted: bool
    ) -> None:
        self.device = device = cuda.open_device()
        formats = {weight.format for weight in weights if weight.role is not Role.VECTOR}
        formats |= {F32, F16, BF16} if adapted else set()
        formats |= {COMPRESSED} if BF16 in formats else set()  # The plan may yet choose it.
        self.kernels, replaced = trusted_kernels(device, cases(formats, [kv_format]))
        self.numerics = f"{NUMERICS}, {device.name}, {replaced}"
        free = device.free_bytes()
        self.vram = vram if vram and vram <= free else int(DEFAULT_VRAM_SHARE * free)
        if vram and vram > free:
            sizes = map(format_size, (free, self.vram))
            log.warning("Only %s of the GPU's memory is free: using %s.", *sizes)

    def open(self, share: GpuShare, cpu: _native.Cpu) -> Gpu:
        link = Link(self.device, self.kernels, share.buffers, share.buffer_bytes)
        return Gpu(self.device, self.kernels, link, cpu)
