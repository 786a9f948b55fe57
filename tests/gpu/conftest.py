import os

import pytest
import torch
from support.simulator import Simulator

from outsize.gpu import cuda
from outsize.planning import gpu
from outsize.runtime import accelerator

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture
def small_reserves(miniature, monkeypatch):
    monkeypatch.setattr(gpu, "VRAM_RESERVE_BYTES", 0)
    monkeypatch.setattr(gpu, "RAM_RESERVE_BYTES", 0)


@pytest.fixture
def simulate(small_reserves, monkeypatch):
    """Makes a new simulated accelerator the one that `--device cuda` finds."""

    def install(checked=False, **options):
        device = Simulator(**options)
        monkeypatch.setattr(cuda, "open_device", lambda: device)
        monkeypatch.setattr(accelerator, "cases", real_cases if checked else lambda *_: [])
        return device

    real_cases = accelerator.cases
    return install
