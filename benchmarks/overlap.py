"""On a SIMULATED accelerator: how well copies overlap arithmetic, and what `dynamic` gains.

Its kernels take the time that given rates imply, and no more: only the logits are filled in.
So does the CPU's attention.
"""

import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks import setting
from outsize import SamplingParams
from outsize.engine.engine import Engine
from outsize.engine.kv_cache_manager import KVCacheManager
from outsize.engine.request import SequenceState
from outsize.gpu import cuda
from outsize.kernels.cpu import CpuKernels
from outsize.kernels.types import Pages, Places
from outsize.measuring import speed
from outsize.runtime import accelerator
from outsize.runtime.options import Options

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import tiny
from support.simulator import Simulator

SHAPE = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 40, "head_dim": 64}
HEADS = {"max_position_embeddings": 32768, "num_attention_heads": 16, "num_key_value_heads": 4}
BUS, TOKENS = 1e9, 8
# A hundredth of a workstation's, so that the simulation's own time does not count.
GPU_RATE, RAM_RATE, SLOW_BUS = 8e9, 0.6e9, 0.25e9


class Idle:
    def log_softmax(self, x: torch.Tensor, out: torch.Tensor) -> None:
        x.numpy()[:] = out.numpy()[:] = 0

    def sample(
        self, logits: torch.Tensor, logprobs: torch.Tensor, draws: Any, out: torch.Tensor
    ) -> None:
        out.numpy()[:] = 0

    def __getattr__(self, name: str) -> object:
        return lambda *_: None


@contextmanager
def simulated(folder: Path, bus_rate: float, weight_rate: float, **given: Any) -> Iterator[Engine]:
    device = Simulator(4 << 30, delays=0, bus_rate=bus_rate, weight_rate=weight_rate)
    device.implementation = Idle()
    options = Options.parse(
        cache_dir=folder / "cache", speculation="off", compression="off", **given
    )
    with (
        mock.patch.object(cuda, "open_device", return_value=device),
        mock.patch.object(accelerator, "cases", return_value=[]),
        mock.patch.object(accelerator, "model_cases", return_value=[]),
        closing(Engine.open(str(folder), options)) as engine,
    ):
        yield engine


def compare_placements(folder: Path, sequences: int, context: int, replies: int) -> None:
    """Prompts count as computed, since their keys and values do not matter."""
    rates, admit = {}, KVCacheManager.admit

    def skipping(manager: KVCacheManager, seq: SequenceState, *rest: Any) -> None:
        admit(manager, seq, *rest)
        manager.begin_step(seq, len(seq.tokens) - 1)
        seq.computed = len(seq.tokens) - 1
        manager.update(seq)

    def attend(kernels: CpuKernels, buffers: Any, pages: Pages, places: Places, *rest: Any) -> None:
        count = (places.positions.numpy() + 1).sum() / 16
        time.sleep(count * pages.cache.page_bytes(pages.format) / RAM_RATE)

    for placement in "gpu", "dynamic":
        options = {"vram": "1460MiB", "max_model_len": context + replies, "placement": placement}
        with (
            simulated(folder, SLOW_BUS, GPU_RATE, **options) as engine,
            mock.patch.object(KVCacheManager, "admit", skipping),
            mock.patch.object(CpuKernels, "attention", attend),
        ):
            for number in range(sequences):
                engine.submit(
                    [number] * context, SamplingParams(max_tokens=replies, ignore_eos=True)
                )
            plan, started, tokens = engine.runner.plan, time.perf_counter(), 0
            while engine.busy:
                tokens += len(engine.step())
            rates[placement] = tokens / (time.perf_counter() - started)
        print(f"  {placement}: the GPU holds {plan.kv_pages * 16:,} tokens", flush=True)
    gain = rates["dynamic"] / rates["gpu"]
    print(
        f"Simulated: {sequences} x {context:,} tokens decode at {rates['gpu']:.1f}/s with gpu and "
        f"{rates['dynamic']:.1f}/s with dynamic: {setting.verdict(gain > 1)}",
        flush=True,
    )


def measure(folder: Path, weight_rate: float) -> None:
    options = {"vram": "768MiB", "max_model_len": 64, "placement": "gpu"}
    with simulated(folder, BUS, weight_rate, **options) as engine:
        speed.decode(engine, 1, 1, 1)
        plan, started = engine.runner.plan, time.perf_counter()
        speed.decode(engine, 1, 1, TOKENS - 1)
        step = (time.perf_counter() - started) / TOKENS
    copying, computing = plan.streamed / BUS, plan.weights / weight_rate
    ratio = step / max(copying, computing)
    print(
        f"Simulated: copies {copying:.3f} s, arithmetic {computing:.3f} s, a step {step:.3f} s, "
        f"{ratio:.2f}x the slower. Target 1.15: {setting.verdict(ratio <= 1.15)}",
        flush=True,
    )


def main() -> None:
    arguments = setting.parser(__doc__).parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=arguments.work) as scratch:
        folder = tiny.save(tiny.random_model(dtype=torch.bfloat16, **SHAPE | HEADS), Path(scratch))
        for weight_rate in 8e9, 1.9e9, 0.8e9:
            measure(folder, weight_rate)
        for load in (48, 224, 32), (1, 8000, 6):
            compare_placements(folder, *load)


if __name__ == "__main__":
    main()
