"""A linear layer's three training matmuls, beside PyTorch's and the cores' fp32 peak."""

import statistics
import time
from collections.abc import Callable

import torch

from benchmarks import setting
from outsize import _native
from outsize.formats.layouts import F32
from outsize.memory.arena import Arena
from outsize.system.processor import Processor

SHAPES = (1024, 1536, 576), (1024, 576, 1536), (1024, 576, 576), (1024, 1024, 2048)
ROUNDS = 15


def matmuls(
    cpu: _native.Cpu, tokens: int, rows: int, columns: int
) -> dict[str, Callable[[], object]]:
    arena = Arena(8 * (tokens * (rows + columns) + rows * columns))  # On huge pages, as in a run.
    shapes = [(tokens, columns), (tokens, rows), (rows, columns)] * 2
    floats = arena.tensor().view(torch.float32).normal_()
    parts = floats[: sum(a * b for a, b in shapes)].split([a * b for a, b in shapes])
    x, slope, weight, to_x, out, to_weight = map(torch.Tensor.view, parts, shapes)
    target = F32.code, [weight.data_ptr()], rows, rows, 0, out.data_ptr(), rows, None
    shape = rows, columns, tokens, slope.data_ptr(), rows
    return {
        "forward": lambda: cpu.linear(x.data_ptr(), tokens, columns, target),
        "input gradient": lambda: cpu.linear_input_gradient(
            F32.code, weight.data_ptr(), *shape, to_x.data_ptr(), True
        ),
        "weight gradient": lambda: cpu.linear_weight_gradient(
            to_weight.data_ptr(), *shape, x.data_ptr(), True
        ),
        "PyTorch": lambda: torch.mm(slope.T, x, out=to_weight),
    }


def rate(work: Callable[[], object], operations: float) -> float:
    time.sleep(0.02)  # Each pool of threads stops spinning before the other starts.
    work()
    started = time.perf_counter()
    for _ in range(3):
        work()
    return 3 * operations / (time.perf_counter() - started)


def main() -> None:
    setting.parser(__doc__, with_model=False).parse_args()
    setting.print_machine()
    cpu = Processor.detect().start()
    for tokens, rows, columns in SHAPES:
        works, peaks = matmuls(cpu, tokens, rows, columns), []
        shares: dict[str, list[float]] = {name: [] for name in works}
        for _ in range(ROUNDS):
            peaks.append(rate(lambda: cpu.spin(0, 200_000), cpu.spin(0, 200_000)))
            for name, work in works.items():
                shares[name].append(rate(work, 2 * tokens * rows * columns) / peaks[-1])
        found = ", ".join(f"{name} {statistics.median(x):.0%}" for name, x in shares.items())
        peak = statistics.median(peaks) / 1e9
        print(f"{tokens} tokens, {rows} x {columns}, of {peak:.0f} Gop/s: {found}", flush=True)


if __name__ == "__main__":
    main()
