import pytest
from support.simulator import TOLERANCES, Simulator

from outsize.gpu import cuda, trust
from outsize.planning import gpu
from outsize.planning.probe import BusRate, ComputeRates, DriveRate
from outsize.planning.profile import HardwareProfile
from outsize.runtime import accelerator, model_planner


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
        monkeypatch.setattr(trust, "TOLERANCES", TOLERANCES)
        for name, real in cases.items():
            monkeypatch.setattr(accelerator, name, real if checked else lambda *_: [])
        return device

    names = "cases", "gradient_cases", "model_cases", "recurrent_cases", "sparse_cases"
    cases = {name: getattr(accelerator, name) for name in names}
    return install


@pytest.fixture
def rates(monkeypatch):
    def install(bus):
        monkeypatch.setattr(model_planner, "PROBE_BYTES", 0)
        monkeypatch.setattr(HardwareProfile, "bus", lambda *_: BusRate(bus))
        monkeypatch.setattr(HardwareProfile, "drive", lambda *_: DriveRate(1e9, 4096, 1))
        monkeypatch.setattr(HardwareProfile, "gpu", lambda *_: ComputeRates(1e12, 1e14, 1))
        monkeypatch.setattr(HardwareProfile, "compute", lambda *_: ComputeRates(3e10, 2e11, 1))

    return install
