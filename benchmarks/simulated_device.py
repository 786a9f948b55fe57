"""A SIMULATED accelerator for fleets, whose replicas would otherwise compete for a few cores.

It computes a small model for real, and then waits for as long as a slow roofline says.
"""

import sys
from pathlib import Path
from typing import Any

import torch

from outsize.gpu import cuda
from outsize.planning import described
from outsize.planning.probe import BusRate, ComputeRates
from outsize.planning.profile import HardwareProfile
from outsize.runtime import accelerator

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import tiny
from support.simulator import Simulator

SHAPE = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 2, "head_dim": 32}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 1, "max_position_embeddings": 4096}
BYTES_PER_SECOND, OPERATIONS_PER_SECOND = 45e6, 1.8e9  # A pass takes 80 ms, and a token 2.
MACHINE = f"""cores = 1
ram = "4GiB"
[machine.gpu]
vram = "1GiB"
memory_gb_s = {BYTES_PER_SECOND / described.GPU_READ_SHARE / 1e9}
bf16_tflops = {OPERATIONS_PER_SECOND / described.GPU_FLOAT_SHARE / 1e12}
bus_gb_s = 10
"""


class Roofline(Simulator):
    def __init__(self) -> None:
        super().__init__(delays=0)

    def cost(self, kernel: str, arguments: Any) -> float:
        """Only products with the model's matrices take time."""
        if kernel == "matmul":
            matrices = [matrix for matrix, _ in arguments[2]]
        else:
            matrices = {"gated_matmul": arguments[2:3], "input_gradient": [arguments[1:2]]}.get(
                kernel, [()]
            )[0]
        size = sum(m.format.matrix_bytes(m.rows, m.columns) for m in matrices)
        operations = size and 2 * len(arguments[0]) * sum(m.rows * m.columns for m in matrices)
        return max(size / BYTES_PER_SECOND, operations / OPERATIONS_PER_SECOND)


def install() -> None:
    cuda.open_device = Roofline
    HardwareProfile.gpu = lambda *_: ComputeRates(BYTES_PER_SECOND, OPERATIONS_PER_SECOND, 1)
    HardwareProfile.bus = lambda *_: BusRate(1e10)
    for name in "cases", "gradient_cases", "model_cases":
        setattr(accelerator, name, lambda *_: [])


def save_model(folder: Path) -> Path:
    return tiny.save(tiny.random_model(dtype=torch.bfloat16, **SHAPE, **HEADS), folder)
