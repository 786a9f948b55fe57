"""What the stages share: the device, its limits, a clock and the report."""

import json
import sys
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import torch

from outsize.gpu import cuda, trust
from outsize.gpu.device import Device
from outsize.gpu.tuner import replayed_seconds
from outsize.system.files import write_atomically
from outsize.system.sizes import MIB


class Report:
    """A JSON object of named results, which is written again as each arrives."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def clear(self) -> None:
        write_atomically(self._path, b"{}")

    def add(self, name: str, **figures: object) -> None:
        figures = {k: float(f"{x:.4g}") if isinstance(x, float) else x for k, x in figures.items()}
        print(f"{name}:", ", ".join(f"{key} {x}" for key, x in figures.items()), flush=True)
        known = json.loads(self._path.read_text()) | {name: figures}
        write_atomically(self._path, json.dumps(known, indent=1).encode())


class Bench:
    """On the simulated accelerator, shapes are tiny and the figures mean nothing."""

    def __init__(self, report: Report, scratch: Path, simulated: bool, layers: int) -> None:
        self.report, self.scratch, self.simulated = report, scratch, simulated
        self.layers, self.place = (4, "cpu") if simulated else (layers, "cuda")
        if simulated:
            sys.path.append("tests")
            from support.simulator import TOLERANCES, Simulator

            cuda.open_device = lambda: Simulator(delays=0)
            trust.TOLERANCES = TOLERANCES

    @cached_property
    def device(self) -> Device:
        return cuda.open_device()

    def sized(self, real: int) -> int:
        return max(1, real // 32) if self.simulated else real

    def seconds(self, work: Callable[[int], object], turns: int = 8) -> float:
        """The median time of `work(turn)`. It is replayed, so Python's own time is left out."""

        def every_turn() -> None:
            for turn in range(turns):
                work(turn)

        if not self.simulated:
            return replayed_seconds(self.device, every_turn) / turns
        started = time.perf_counter()
        every_turn()
        self.device.compute.mark().wait()
        return (time.perf_counter() - started) / turns

    @cached_property
    def bandwidth(self) -> float:
        """Of a copy within the GPU, counting the bytes read and those written."""
        source, copy = torch.ones(2, self.sized(128 * MIB), device=self.place)
        return 2 * source.nbytes / self.seconds(lambda _: torch.neg(source, out=copy))
