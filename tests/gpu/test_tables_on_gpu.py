"""Tables that stay on the drive, beside a simulated accelerator."""

import pytest
from support import tiny, tuning
from support.replies import TOKENS, least, replies
from support.tables import embed_by_table

import outsize
from outsize.system.sizes import KIB

COPYING = {"device": "cuda", "placement": "gpu"}


def test_each_replay_of_a_graph_has_its_own_rows(tiny_folder, simulate, monkeypatch):
    expected, device = replies(tiny_folder, max_model_len=640)[0], simulate()
    embed_by_table(monkeypatch)
    assert replies(tiny_folder, max_model_len=640, **COPYING)[0] == expected
    assert device.replays > 0


@pytest.mark.thorough
def test_n_grams_under_each_placement(save, simulate, rates, monkeypatch):
    folder = save(tiny.random_model("qwen4_exp_text", num_hidden_layers=2))
    options = {"max_model_len": 640, "prompts": [TOKENS[:90], TOKENS[5:9]]}
    rates(1e10)
    expected, device = replies(folder, **options)[0], simulate()
    options |= COPYING
    assert replies(folder, **options)[0] == expected
    assert device.replays > 0
    vram = least("vram", folder, monkeypatch, max_model_len=640, **COPYING) + 40 * KIB
    for placement in "dynamic", "hybrid", "gpu":
        simulate(size=vram)
        assert replies(folder, **options | {"vram": vram, "placement": placement})[0] == expected


@pytest.mark.thorough
@pytest.mark.usefixtures("fixed_rates")
@pytest.mark.parametrize("lora", [{}, {"lora_rank": 3}], ids=["full", "lora"])
def test_training_has_the_cpus_bits(lora, save, simulate, tmp_path):
    job = (
        save(tiny.random_model("qwen4_exp_text", num_hidden_layers=2)),
        tuning.chats(4, longest=12),
    )
    options = {"batch_size": 2, "max_steps": 2, "lr": 1e-2} | lora
    expected = tuning.signature(outsize.train(*job, tmp_path / "cpu", **options))
    simulate()
    assert (
        tuning.signature(outsize.train(*job, tmp_path / "gpu", device="cuda", **options))
        == expected
    )
