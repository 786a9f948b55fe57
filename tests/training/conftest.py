import pytest


@pytest.fixture(autouse=True)
def rates_unless_probed(request):
    if "probes" not in request.keywords:
        request.getfixturevalue("fixed_rates")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
