"""The share of a small model's decode step that is spent outside the native code."""

import time
from collections.abc import Callable
from contextlib import closing
from typing import Any
from unittest import mock

from benchmarks import setting
from outsize import _native
from outsize.engine.engine import Engine
from outsize.engine.params import SamplingParams
from outsize.runtime.options import Options

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 400


class Timed:
    """The kernels, with a clock around each call."""

    seconds = 0.0

    def __init__(self, cpu: _native.Cpu) -> None:
        for name in (name for name in dir(cpu) if not name.startswith("_")):
            member = getattr(cpu, name)
            setattr(self, name, self._timed(member) if callable(member) else member)

    def _timed(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            started = time.perf_counter()
            result = call(*arguments)
            self.seconds += time.perf_counter() - started
            return result

        return timed


def main() -> None:
    setting.parser(__doc__, with_model=False).parse_args()
    setting.print_machine()
    for weights in "original", "q8":
        options = Options.parse(weights=weights, speculation="off")
        cpu = Timed(options.processor.start())
        with (
            mock.patch("outsize.system.processor.Processor.start", return_value=cpu),
            closing(Engine.open(SMALL, options)) as engine,
        ):
            engine.submit([1], SamplingParams(temperature=0, max_tokens=STEPS + 9, ignore_eos=True))
            for _ in range(8):
                engine.step()
            cpu.seconds, started = 0.0, time.perf_counter()
            for _ in range(STEPS):
                engine.step()
            share = 1 - cpu.seconds / (seconds := time.perf_counter() - started)
        print(
            f"{weights}: Python takes {share:.1%} of a step of {1000 * seconds / STEPS:.1f} ms; "
            f"target under 5%: {setting.verdict(share < 0.05)}"
        )


if __name__ == "__main__":
    main()
