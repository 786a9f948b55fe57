"""Every tile that `outsize tune` would try at an 8B's shapes: its speed, and its bits."""

import time

from benchmarks.gpu.bench import Bench
from benchmarks.gpu.kernels import PREFILL, SHAPES
from outsize.formats.layouts import BF16, Q4Z
from outsize.gpu import tuner
from outsize.gpu.problems import MatmulProblem
from outsize.ops.elementwise import FUNCTIONS

SECONDS = 80  # For each problem. Most of them go into compiling.


def measure(bench: Bench) -> None:
    """A tile that changes bits is refused, so it is listed, and is no failure."""
    (rows, columns), add = map(bench.sized, SHAPES["down"]), FUNCTIONS["add"]
    for tokens in 1, bench.sized(PREFILL):
        for format in BF16, Q4Z:
            problem = MatmulProblem(tokens, format, columns, (rows,), add.with_constants(1.0))
            trials = list(tuner.search(bench.device, problem, time.monotonic() + SECONDS))
            gains = {each: each.default_seconds / each.seconds for each in trials if each.seconds}
            bench.report.add(
                f"tiles for {tokens} tokens, {format.name} {rows} x {columns}",
                tried=len(trials),
                speed_ups={str(list(each.tile)): round(gain, 2) for each, gain in gains.items()},
                other_bits=[trial.tile for trial in gains if not trial.same_bits],
            )
