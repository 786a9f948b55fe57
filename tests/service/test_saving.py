"""A client's adapter is saved, resumed, and sampled from by the engine beside it."""

import errno
import tarfile
from pathlib import Path

import numpy as np
import pytest
from support import tiny
from support import training_service as clients
from support.driving import flip_byte
from support.training_service import ADAM, SPECS, batch, opened

from outsize import SamplingParams
from outsize.errors import BudgetError, DamagedError, InputError
from outsize.service import saving
from outsize.service.client import AdapterSpec
from outsize.service.datum import Datum
from outsize.service.service import Work

pytestmark = pytest.mark.usefixtures("miniature")
FIXTURE = Path(__file__).parents[1] / "fixtures" / "client-v1.tar.xz"


def step(service, adapter, seed):
    service.forward_backward([Work(adapter, batch(seed, 2, 20))])
    return service.optim_step(adapter, ADAM), clients.weights(adapter)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_resuming_and_sampling_give_the_same_bits(family, save, tmp_path):
    folder = save(tiny.random_model(family, tie_word_embeddings=family == "llama"))
    with opened(folder) as service:
        adapter = service.create(SPECS[0])
        step(service, adapter, 0)
        service.save(adapter, tmp_path / "saved", optimiser=True)
        expected = step(service, adapter, 1)
    with opened(folder, threads=2) as service:
        adapter, engine = service.create(saving.read_spec(tmp_path / "saved")), service.engine
        service.load(adapter, tmp_path / "saved")
        assert step(service, adapter, 1) != expected
        service.load(adapter, tmp_path / "saved", optimiser=True)
        assert step(service, adapter, 1) == expected

        for temperature in 1, 0.6:  # The second replaces the first, under its name.
            step(service, adapter, 2)
            service.save(adapter, tmp_path / "sampled")
            engine.input_processor.add_adapter("tuned", tmp_path / "sampled")
            params = SamplingParams(temperature=temperature, max_tokens=20, ignore_eos=True, seed=0)
            request, sampled = engine.submit([0, 9, 30], params, adapter="tuned"), []
            while engine.busy:
                sampled += [update.logprob for update in engine.step()]
            tokens = [0, 9, 30, *request.result.outputs[0].token_ids]
            work = Work(adapter, [Datum(tokens[:-1], tokens[1:], np.zeros(22))])
            for run in service.forward, service.forward_backward:
                assert run([work])[0][0][2:].tolist() == sampled
        engine.input_processor.remove_adapter("tuned")
        with pytest.raises(InputError, match="no adapter named"):
            engine.submit([0], params, adapter="tuned")
    assert not list(tmp_path.glob(".*"))


def test_a_failed_save_or_load_loses_nothing(tiny_folder, tmp_path, monkeypatch):
    def fill_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with opened(tiny_folder) as service:
        adapter, folder = service.create(SPECS[2]), tmp_path / "saves" / "one"
        _, saved = step(service, adapter, 0)
        service.save(adapter, folder, optimiser=True)
        _, later = step(service, adapter, 1)
        monkeypatch.setattr(saving, "write_tensors", fill_disk)
        with pytest.raises(BudgetError, match="No space"):
            service.save(adapter, folder, optimiser=True)
        assert list(folder.parent.iterdir()) == [folder]
        flip_byte(moments := folder / saving.MOMENT_FILES[1], moments.stat().st_size - 5)
        with pytest.raises(DamagedError):
            service.load(adapter, folder, optimiser=True)
        assert (clients.weights(adapter), adapter.updates) == (later, 2)
        service.load(adapter, folder)
        assert (clients.weights(adapter), adapter.updates) == (saved, 0)

        service.save(adapter, folder)
        with pytest.raises(InputError, match="without its optimiser"):
            service.load(adapter, folder, optimiser=True)
        with pytest.raises(InputError, match="rank 1 and alpha 5 on attention, head"):
            service.load(service.create(SPECS[0]), folder)
        with pytest.raises(InputError, match="holds no adapter"):
            service.load(adapter, tmp_path)
    with pytest.raises(InputError, match="this is an adapter"):
        opened(folder)


def test_version_1_resumes(tmp_path):
    """The fixture has a model, an adapter after one step, and the same after another."""
    with tarfile.open(FIXTURE) as archive:
        archive.extractall(tmp_path, filter="data")
    with opened(tmp_path / "model") as service:
        spec = saving.read_spec(tmp_path / "first")
        assert spec == AdapterSpec(1, seed=7)
        resumed, expected = service.create(spec), service.create(spec)
        service.load(resumed, tmp_path / "first", optimiser=True)
        service.load(expected, tmp_path / "second")
        service.forward_backward([Work(resumed, [Datum([0, 5, 9], [5, 9, 1], [-1, -1, -2])])])
        service.optim_step(resumed, ADAM)
        assert clients.weights(resumed) == clients.weights(expected)
