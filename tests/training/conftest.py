import pytest

from outsize.planning.training import Rates
from outsize.training.job import Job


@pytest.fixture(autouse=True)
def fixed_rates(request, monkeypatch):
    """Probing takes seconds, and would let the machine's mood choose the plan."""
    if "probes" not in request.keywords:
        monkeypatch.setattr(Job, "rates", lambda job: Rates(1e-3, 2e-3, 1e-3, 2e9, 1e9))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
