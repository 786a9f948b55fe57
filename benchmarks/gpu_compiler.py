"""Compiles the GPU's kernels for a card that is not there, and reads the machine code."""

import re
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

from outsize.gpu.triton.launch_gradients import TritonKernels
from outsize.gpu.triton.launcher import OPTIONS, addresses
from outsize.gpu.triton.tuning import Card
from outsize.system.sizes import KIB


class Target(NamedTuple):
    """An architecture and a card that has it. It is also all that Triton asks of a driver."""

    architecture: GPUTarget
    card: Card

    def get_current_device(self) -> object:
        return self.architecture.arch

    def get_current_stream(self, device: object) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return self.architecture


TARGETS = {
    "sm_80": Target(GPUTarget("cuda", 80, 32), Card(163 * KIB, 108, 8)),  # A100
    "sm_89": Target(GPUTarget("cuda", 89, 32), Card(99 * KIB, 128, 8)),  # RTX 4090
    "sm_90": Target(GPUTarget("cuda", 90, 32), Card(227 * KIB, 132, 9)),  # H100
    "sm_120": Target(GPUTarget("cuda", 120, 32), Card(99 * KIB, 170, 12)),  # RTX 5090
    "gfx942": Target(GPUTarget("hip", "gfx942", 64), Card(64 * KIB, 304)),  # MI300X
}


class Instruction(NamedTuple):
    """One of PTX, or of SASS, which is NVIDIA's machine code."""

    text: str  # Without its predicate.
    file: str  # In PTX, the name of the source that it came from.

    @property
    def loaded_bytes(self) -> int:
        """In PTX, what a thread reads from the GPU's memory, or 0."""
        if copy := re.match(r"cp\.async\.c[ag]\..*\], (\w+)", self.text):
            return int(copy[1], 0)
        load = re.match(r"ld\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s", self.text)
        return int(load[1] or 1) * int(load[2]) // 8 if load else 0

    @property
    def multiply_adds(self) -> int:
        """A warp's, on tensor cores. Four warps share one of Hopper's."""
        shape = re.match(r"(?:HGMMA\.64x|wgmma\.mma_async\S*m64n)(\d+)[xk](\d+)", self.text)
        shape = shape or re.match(r"(?:HMMA\.16|mma\.sync\S*m16n)(8)k?(\d+)", self.text)
        return 16 * int(shape[1]) * int(shape[2]) if shape else 0


@dataclass
class Launch:
    """A kernel, compiled as it would be launched. The properties are for NVIDIA's targets."""

    name: str
    grid: Sequence[int]
    constants: dict[str, Any]
    compiled: Any

    @property
    def blocks(self) -> int:
        return prod(self.grid)

    @cached_property
    def resources(self) -> dict[str, int]:
        """A thread's: REG is its registers, and STACK the bytes that it spills."""
        usage = self._run(triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage")
        return {name: int(size) for name, size in re.findall(r"(\w+):(\d+)", usage)}

    @cached_property
    def loop(self) -> list[Instruction]:
        """Without NOPs, with which sm_120 fills the wait for a tensor core."""
        listing = self._run(triton.knobs.nvidia.nvdisasm.path, "--print-code")
        return [each for each in inner_loop(listing) if not each.text.startswith("NOP")]

    @cached_property
    def ptx_loop(self) -> list[Instruction]:
        """SASS does not reliably say which source a load came from."""
        return inner_loop(self.compiled.asm["ptx"])

    def _run(self, *command: str) -> str:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(self.compiled.asm["cubin"])
            return subprocess.check_output([*command, file.name], text=True, stderr=subprocess.PIPE)


def inner_loop(listing: str) -> list[Instruction]:
    """Of the loops on tensor cores that hold no other such loop, the one that multiplies most.
    The `listing` is PTX or SASS."""
    code, labels, loops, file = list[Instruction](), {}, list[range](), ""
    for line in listing.splitlines():
        if found := re.match(r"\s*\.loc\s.*?// (\S+?):", line):
            file = found[1]
        elif found := re.match(r"([.$]L\w+):", line):
            labels[found[1]] = len(code)
        elif found := re.match(r"\s+(?:/\*\w+\*/\s+)?(?:@\S+\s+)?(\w.*?)\s*;", line):
            code.append(Instruction(found[1], file))
            jump = re.match(r"(?:BRA|bra).*([.$]L\w+)", found[1])
            if jump and jump[1] in labels:
                loops.append(range(labels[jump[1]], len(code)))
    work = {loop: size for loop in loops if (size := sum(code[n].multiply_adds for n in loop))}
    inner = [a for a in work if not any(a != b and b[0] in a and b[-1] in a for b in work)]
    return [code[n] for n in max(inner, key=work.__getitem__, default=())]


class Compiler(TritonKernels):
    """Kernels that compile what they would launch, and add it to `launches`. They need a process
    that does not interpret, which Triton decides on import."""

    def __init__(self, target: Target, kind: str = "bf16") -> None:
        super().__init__(torch.from_numpy, kind, target.card)
        self.launches, self._target = list[Launch](), target

    def launch(
        self, kernel: Any, grid: Sequence[int], *arguments: object, **constants: Any
    ) -> None:
        triton.runtime.driver.set_active(self._target)
        compiled = kernel.warmup(*addresses(arguments), grid=grid, **constants, **OPTIONS)
        self.launches.append(Launch(kernel.__name__, grid, constants, compiled))
