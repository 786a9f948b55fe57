"""What the compiler makes of the GPU's hot kernels at real shapes. It needs no GPU.

Each row is a kernel on a target. The exit status is 1 if any misses a gate:

    spill      A matmul keeps nothing on the stack. Attention does, since it holds a segment's sums
               beside the running ones, but its inner loop must not touch that.
    shared     It fits the shared memory of the target's card.
    loads      A matmul's loop reads its weights' codes 16 bytes to a thread. `wide` is the share of
               bytes that it reads so, and must be half or more. The rest are scales and other
               small fields, of which a tile has too few.
    pipelined  The loop copies all of those, or keys and values, asynchronously, for a later turn.
    serial     On Hopper, the loop does not wait for each `wgmma` before it starts the next.
    loop       Prefill in bf16 takes at most 151 instructions for a warp's 131,072 multiply-adds.
    blocks     Attention for one token after 8,192 has 128 thread blocks or more.

`loop` is a warp's instructions in one turn of the inner loop. `a weight` is a thread's for each
weight that it unpacks, and `131,072` a warp's for that many multiply-adds.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.gpu_compiler import TARGETS, Compiler, Launch
from outsize.formats.layouts import BF16, F16, FORMATS, Format
from outsize.kernels.interface import Kernels
from outsize.kernels.types import (
    Epilogue,
    ExpertTable,
    Grouping,
    Matrix,
    Pages,
    Places,
    Prepared,
    expert_tile_tokens,
)
from outsize.memory.kv import KVCache
from outsize.ops.elementwise import FUNCTIONS
from outsize.ops.layers import SILU
from outsize.system.sizes import MIB

NVIDIA = [name for name in TARGETS if name.startswith("sm_")]
WEIGHTS = [name for name, format in FORMATS.items() if not format.compresses]
# Llama 3.1 8B's MLP and attention, and an expert of Qwen3.5-35B-A3B.
DENSE, EXPERT, CHOSEN_EXPERTS = (14336, 4096), (512, 2048), 8
PREFILL, CONTEXT, HEADS, KV_HEADS, HEAD_DIM = 2048, 8192, 32, 8, 128
SWIGLU = FUNCTIONS["glu"].with_constants(*SILU.constants)
ADDRESS = 1 << 40  # Nothing is run, so nothing has to be there.

# A sixth of the 906 that a plain loop took, with 64 rows, 128 tokens and 64 columns on four warps.
MOST_INSTRUCTIONS, TURN = 906 // 6, 64 * 128 * 64 // 4
LEAST_BLOCKS = 128
COLUMNS = {
    "target": 7, "kernel": 22, "format": 13, "blocks": 7, "registers": 10, "spill": 6, "shared": 7,
    "loads": 7, "wide": 5, "pipelined": 10, "loop": 5, "a weight": 9, "131,072": 8, "missed": 0,
}  # fmt: skip


def matrix(format: Format, rows: int, columns: int) -> Matrix:
    return Matrix(format, rows, columns, rows, [ADDRESS])


def dense(tokens: int, kernels: Kernels, format: Format) -> None:
    """An MLP: its gated matmul, and the one that adds to the residual."""
    inner, x = (torch.empty(tokens, size) for size in DENSE)
    gate, down = matrix(format, *DENSE), matrix(format, *reversed(DENSE))
    kernels.gated_matmul(x, ADDRESS, [gate, gate], SWIGLU, inner, Prepared(format, ADDRESS))
    kernels.matmul(inner, ADDRESS, [(down, x)], Epilogue(FUNCTIONS["add"].with_constants(1.0), x))


def experts(tokens: int, kernels: Kernels, format: Format) -> None:
    """The same for some experts, each with that many `tokens`."""
    (inner, columns), count = EXPERT, CHOSEN_EXPERTS * tokens
    matrices = [matrix(format, *shape) for shape in (EXPERT, EXPERT, (columns, inner))]
    table = ExpertTable(matrices, torch.empty(CHOSEN_EXPERTS, 6))
    size = expert_tile_tokens(count, CHOSEN_EXPERTS)
    grouping = Grouping(torch.empty(count), torch.empty(CHOSEN_EXPERTS, 3), size)
    x, *buffers = (torch.empty(count, width) for width in (columns, inner, inner, columns))
    kernels.grouped_mlp(x, ADDRESS, grouping, table, SWIGLU, buffers)


def attention(tokens: int, kernels: Kernels, format: Format) -> None:
    cache, positions = KVCache(KV_HEADS, HEAD_DIM), np.arange(CONTEXT, dtype=np.int32)[-tokens:]
    pages = Pages(cache, format, ADDRESS, cache.page_bytes(format), 0, CONTEXT)
    table = np.arange(CONTEXT // 16, dtype=np.int32)
    places = Places.of(positions, 0 * positions, table, torch.from_numpy)
    widths = [HEAD_DIM * n for n in (HEADS, KV_HEADS, KV_HEADS, HEADS)] + [2 * HEADS]
    buffers = [torch.empty(tokens, width) for width in widths]
    kernels.attention(buffers, pages, places, HEAD_DIM**-0.5, 0, torch.empty(16 * MIB))


CALLS: dict[str, Callable[[Kernels, Format], None]] = {
    "decode": partial(dense, 1),
    "prefill": partial(dense, PREFILL),
    "experts-decode": partial(experts, 1),
    "experts-prefill": partial(experts, 64),
    "attention-decode": partial(attention, 1),
    "attention-prefill": partial(attention, PREFILL),
}


class Figures(NamedTuple):
    """What a kernel's code shows."""

    blocks: int
    registers: int
    spill: int  # In bytes, as `shared` and `loads` are.
    shared: int
    loads: list[int]  # The widths of those of weights, or in attention of all.
    wide: float  # The share of their bytes that is read 16 at a time.
    pipelined: bool
    serial: bool
    loop: int
    a_weight: float | None
    a_turn: float
    spills_in_loop: bool

    @classmethod
    def of(cls, launch: Launch, has_weights: bool) -> "Figures":
        loop, work = launch.loop, sum(each.multiply_adds for each in launch.loop)
        # Weights are read in that one file, and activations and codebooks are not.
        own = [x for x in launch.ptx_loop if x.file == "lines.py" or not has_weights]
        widths = [x.loaded_bytes for x in own if x.loaded_bytes]
        copies = [x.text.startswith("cp.async") for x in own if x.loaded_bytes]
        started = sum(x.text.startswith("HGMMA") for x in loop)
        awaited = sum(x.text == "WARPGROUP.DEPBAR.LE gsb0, 0x0" for x in loop)
        return cls(
            launch.blocks,
            launch.resources["REG"],
            launch.resources["STACK"],
            launch.compiled.metadata.shared,
            sorted(set(widths)),
            16 * widths.count(16) / max(1, sum(widths)),
            any(copies) and (all(copies) or not has_weights),
            awaited >= started > 0,
            len(loop),
            32 * len(loop) * launch.constants["tile_tokens"] / work if has_weights else None,
            len(loop) * TURN / work,
            any(x.text.startswith(("LDL", "STL")) for x in loop),
        )

    def missed(self, target: str, call: str, format: Format) -> list[str]:
        gates = {
            "spill": not (self.spills_in_loop if call.startswith("attention") else self.spill),
            "shared": self.shared <= TARGETS[target].card.shared_bytes,
            "loads": self.wide >= 0.5,
            "pipelined": self.pipelined,
            "serial": not self.serial,
            "loop": (call, format) != ("prefill", BF16) or self.a_turn <= MOST_INSTRUCTIONS,
            "blocks": call != "attention-decode" or self.blocks >= LEAST_BLOCKS,
        }
        return [name for name, passed in gates.items() if not passed]

    def cells(self) -> list[object]:
        return [
            *self[:4],
            ",".join(map(str, self.loads)),
            f"{self.wide:.0%}",
            "yes" if self.pipelined else "no",
            self.loop,
            "" if self.a_weight is None else f"{self.a_weight:.2f}",
            round(self.a_turn),
        ]


def hot_launches(target: str, call: str, format: Format) -> list[Launch]:
    """Of those that a call makes, the ones that loop over tensor cores."""
    CALLS[call](compiler := Compiler(TARGETS[target]), format)
    found = [each for each in compiler.launches if each.loop]
    return found or sys.exit(f"On {target}, {call} in {format} does not use tensor cores.")


def show(*cells: object) -> None:
    padded = (str(cell).ljust(width) for cell, width in zip(cells, COLUMNS.values(), strict=True))
    print(" ".join(padded).rstrip(), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name, choices in ("targets", NVIDIA), ("kernels", list(CALLS)), ("formats", WEIGHTS):
        parser.add_argument(
            f"--{name}", nargs="+", choices=choices, default=choices, metavar="NAME",
            help=f"some of {', '.join(choices)} (default: all)",
        )  # fmt: skip
    arguments, failures = parser.parse_args(), 0
    show(*COLUMNS)
    for target, call in product(arguments.targets, arguments.kernels):
        has_weights = not call.startswith("attention")
        for format in [FORMATS[name] for name in arguments.formats] if has_weights else [F16]:
            for launch in hot_launches(target, call, format):
                figures = Figures.of(launch, has_weights)
                name = call + ",gated" * launch.constants.get("gated", False)
                missed = figures.missed(target, call, format)
                show(target, name, format, *figures.cells(), " ".join(missed))
                failures += bool(missed)
    sys.exit(f"{failures} of the kernels missed a gate." if failures else 0)


if __name__ == "__main__":
    main()
