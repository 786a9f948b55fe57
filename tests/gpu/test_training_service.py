"""A training server on a simulated accelerator, whose kernels and so bits are the CPU's."""

import re

import pytest
from support import tiny
from support import training_service as clients
from support.marks import thorough
from support.training_service import SPECS, Chats, opened

from outsize.errors import InputError, OutsizeError
from outsize.planning import gpu


@pytest.mark.parametrize("family", ["qwen3", thorough("qwen3_moe")])
def test_the_same_bits_as_on_the_cpu(family, save, simulate, monkeypatch):
    folder, specs = save(tiny.random_model(family, num_hidden_layers=2)), SPECS[:3:2]
    with opened(folder) as service:
        expected = [clients.train_alone(service, spec) for spec in specs]
    options = {"memory": 24 << 20, "max_length": 48, "device": "cuda", "speculation": False}
    simulate()
    monkeypatch.setattr(gpu, "too_small", lambda _, least: OutsizeError(least))
    with pytest.raises(OutsizeError) as refusal:
        opened(folder, vram=1, **options)
    vram = int(re.match(r"\d+", str(refusal.value))[0])
    simulate(size=vram)
    with opened(folder, vram=vram, **options) as service:
        assert (
            clients.train_together(service, specs, 0, between=Chats(service.engine, 9)) == expected
        )


def test_other_placements_are_refused(tiny_folder):
    with pytest.raises(InputError, match="--placement gpu"):
        opened(tiny_folder, placement="dynamic")
