"""A SIMULATED accelerator for fleets, whose replicas would otherwise compete for a few cores.

Its kernels take as long as a slow roofline says.
"""

import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.overlap import Idle
from outsize.gpu import cuda
from outsize.planning import described
from outsize.planning.probe import BusRate, ComputeRates
from outsize.planning.profile import HardwareProfile
from outsize.runtime import accelerator

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import tiny
from support.simulator import Simulator

HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2, "max_position_embeddings": 4096}
PASS_SECONDS, TOKEN_SECONDS = 0.12, 0.004  # For all the matrices.


class Setup(NamedTuple):
    """A model, and the rates of a device for it. Unless it `computes`, all logits are zero."""

    width: int
    layers: int
    computes: bool

    @property
    def bytes_per_second(self) -> float:
        return 2 * 11.5 * self.width**2 * self.layers / PASS_SECONDS

    @property
    def operations_per_second(self) -> float:
        return self.bytes_per_second * PASS_SECONDS / TOKEN_SECONDS

    @property
    def machine(self) -> str:
        """As in a fleet's file, whose rates are limits that kernels reach a share of."""
        return f"""cores = 1
ram = "4GiB"
[machine.gpu]
vram = "1GiB"
memory_gb_s = {self.bytes_per_second / described.GPU_READ_SHARE / 1e9}
bf16_tflops = {self.operations_per_second / described.GPU_FLOAT_SHARE / 1e12}
bus_gb_s = 10
"""

    def save_model(self, folder: Path) -> Path:
        shape = {
            "hidden_size": self.width,
            "intermediate_size": 3 * self.width,
            "head_dim": self.width // 8,
        }
        model = tiny.random_model(
            dtype=torch.bfloat16, num_hidden_layers=self.layers, **shape, **HEADS
        )
        return tiny.save(model, folder)

    def install(self) -> None:
        cuda.open_device = lambda: Roofline(self)
        HardwareProfile.gpu = lambda *_: ComputeRates(
            self.bytes_per_second, self.operations_per_second, 1
        )
        HardwareProfile.bus = lambda *_: BusRate(1e10)
        for name in "cases", "gradient_cases", "model_cases":
            setattr(accelerator, name, lambda *_: [])


# Training needs real numbers, and so a small model. Serving needs a model's real proportions.
SERVING, TRAINING = Setup(1024, 16, computes=False), Setup(256, 2, computes=True)


class Roofline(Simulator):
    def __init__(self, setup: Setup) -> None:
        super().__init__(delays=0)
        self._setup = setup
        if not setup.computes:
            self.implementation = Idle()

    def cost(self, kernel: str, arguments: Any) -> float:
        """It moves its tensors and matrices once, and attention its keys and values."""
        matrices = {
            "matmul": lambda: [matrix for matrix, _ in arguments[2]],
            "gated_matmul": lambda: arguments[2],
            "input_gradient": lambda: arguments[1:2],
        }.get(kernel, list)()
        size = sum(m.format.matrix_bytes(m.rows, m.columns) for m in matrices)
        operations = size and 2 * len(arguments[0]) * sum(m.rows * m.columns for m in matrices)
        if kernel == "rotary_attention":
            buffers, pages, places, *_ = arguments
            seen, arguments = places.positions.numpy() + 1, buffers
            size = (
                seen[np.array(places.bounds[1:]) - 1].sum()
                * pages.cache.page_bytes(pages.format)
                / 16
            )
            operations = 4 * buffers[0].shape[1] * seen.sum()
        return max(
            (size + _tensor_bytes(arguments)) / self._setup.bytes_per_second,
            operations / self._setup.operations_per_second,
        )


def _tensor_bytes(x: Any) -> int:
    if isinstance(x, list | tuple):
        return sum(map(_tensor_bytes, x))
    return x.nbytes if isinstance(x, torch.Tensor) and x.dim() == 2 else 0
