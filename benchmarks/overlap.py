"""How well copies overlap arithmetic, on a SIMULATED accelerator with given rates.

Its kernels take the time that the rates imply, and no more: only the logits are filled in.
"""

import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from unittest import mock

import torch

from benchmarks import ours, setting
from outsize.engine.engine import Engine
from outsize.gpu import cuda
from outsize.runtime import accelerator
from outsize.runtime.options import Options

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import tiny
from support.simulator import Simulator

SHAPE = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 40, "head_dim": 64}
HEADS = {"num_attention_heads": 16, "num_key_value_heads": 4}
BUS, TOKENS = 1e9, 8


class Idle:
    def log_softmax(self, x: torch.Tensor, out: torch.Tensor) -> None:
        x.numpy()[:] = out.numpy()[:] = 0

    def __getattr__(self, name: str) -> object:
        return lambda *_: None


def measure(folder: Path, weight_rate: float) -> None:
    device = Simulator(delays=0, bus_rate=BUS, weight_rate=weight_rate)
    device.implementation = Idle()
    fixed = {"device": "cuda", "placement": "gpu", "speculation": "off", "compression": "off"}
    options = Options.parse(vram="768MiB", max_model_len=64, cache_dir=folder / "cache", **fixed)
    with (
        mock.patch.object(cuda, "open_device", return_value=device),
        mock.patch.object(accelerator, "cases", return_value=[]),
        closing(Engine.open(str(folder), options)) as engine,
    ):
        ours.decode(engine, 1, 1, 1)
        plan, started = engine.runner.plan, time.perf_counter()
        ours.decode(engine, 1, 1, TOKENS - 1)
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


if __name__ == "__main__":
    main()
