import functools
import gc
import io
import itertools
import os
import signal
import sys
from types import SimpleNamespace

import pytest
import torch

if not torch.cuda.is_available():  # Before `transformers` imports Triton.
    os.environ["TRITON_INTERPRET"] = "1"

from support import scaling, tiny

from outsize import _native
from outsize.cli.app import main
from outsize.planning import limits, probe
from outsize.system import processor
from outsize.training.job import Job

# A job in a shell's background ignores Ctrl-C, and so would the processes that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    """Spares every full garbage collection a scan of all that has been imported."""
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # Or Triton would report its objects as leaked.


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, monkeypatch):
    """Every test has its own cache, and none sees the developer's settings."""
    monkeypatch.setenv("OUTSIZE_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("OUTSIZE_ISA", raising=False)
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def no_gpu(request, monkeypatch):
    """Unless a test is for a real one. `--device auto` would take it, in a child process too."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture(autouse=True)
def one_thread(request, monkeypatch):
    """Unless a test asks for more. Workers would spin against those of the tests beside it."""
    if not request.node.get_closest_marker("thorough"):
        monkeypatch.setattr(processor, "usable_cores", lambda: 1)


@pytest.fixture(params=_native.supported_isas())
def isa(request, monkeypatch):
    monkeypatch.setenv("OUTSIZE_ISA", request.param)
    return request.param


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A small Llama that tests share, and must not change."""
    return tiny.save(tiny.random_model(), tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def save(tmp_path):
    """Saves a `transformers` model, with a tokenizer, into a new folder."""
    numbers = itertools.count()

    @functools.wraps(tiny.save)
    def save_in_new_folder(model, **options):
        return tiny.save(model, tmp_path / f"model-{next(numbers)}", **options)

    return save_in_new_folder


@pytest.fixture
def miniature(monkeypatch):
    """Scales memory down, so that a tiny model has many slabs and streams under `ram=`."""
    scaling.shrink(monkeypatch)


@pytest.fixture
def fixed_rates(monkeypatch):
    """Probing takes seconds, and would let the machine's mood choose a run's plan."""
    scaling.fix_rates(monkeypatch)


@pytest.fixture
def quick_probes(monkeypatch):
    monkeypatch.setattr(probe, "PROBE_BYTES", 16 << 20)
    monkeypatch.setattr(probe, "TIMED_SECONDS", 0)
    monkeypatch.setattr(limits, "READ_BYTES", 16 << 20)
    monkeypatch.setattr(limits, "TIMED_SECONDS", 0.01)


@pytest.fixture
def plans(monkeypatch):
    """Each plan that is made."""
    made, plan = [], Job.plan
    monkeypatch.setattr(Job, "plan", lambda job: made.append(plan(job)) or made[-1])
    return made


@pytest.fixture
def eager(monkeypatch):
    """Makes speculation draft, which a tiny model's timings would never justify."""
    scaling.draft_eagerly(monkeypatch)


@pytest.fixture
def call(monkeypatch, capfd):
    """Runs the command in this process, which saves importing torch again."""

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["outsize", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), "utf-8"))
        capfd.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        return SimpleNamespace(code=stop.value.code, **capfd.readouterr()._asdict())

    return run
