"""Which cases `make test` leaves to `make test-thorough`, so that it stays quick."""

from functools import partial

import pytest

thorough = partial(pytest.param, marks=pytest.mark.thorough)
