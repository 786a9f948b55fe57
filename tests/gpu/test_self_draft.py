"""The model's own `q4` draft, on the simulated accelerator."""

from contextlib import closing

import pytest
from support import tiny
from support.driving import greedy
from support.marks import thorough

from outsize.engine.engine import Engine
from outsize.planning import self_draft
from outsize.runtime.model_planner import ModelPlanner
from outsize.runtime.options import Options


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize(
    ("family", "placement"), [("llama", "gpu"), thorough("mixtral", "dynamic")]
)
def test_it_drafts_beside_streamed_weights(family, placement, save, simulate, rates, monkeypatch):
    rates(bus=1e10)
    monkeypatch.setattr(self_draft, "LEAST_GAIN", 0)
    folder = save(tiny.random_model(family, num_hidden_layers=4, intermediate_size=184))
    vram = (folder / "model.safetensors").stat().st_size * 9 // 10

    def reply(speculation):
        device = simulate(size=vram, delays=0)
        given = {"vram": vram, "placement": placement, "max_model_len": 32}
        with closing(
            Engine.open(str(folder), Options.parse(speculation=speculation, **given))
        ) as engine:
            request, drafted = engine.submit([4, 5], greedy(20, ignore_eos=True, logprobs=1)), False
            while engine.busy:
                engine.step()
                drafted |= engine.runner.draft_is_loaded
            assert engine.runner.plan.streamed
            assert drafted == (speculation == "auto")
            assert not drafted or engine.speculator.draft_tokens["accepted"]
        assert device.used == 0
        output = request.result.outputs[0]
        return output if placement == "gpu" else output.token_ids

    assert reply("auto") == reply("off")


@pytest.mark.usefixtures("eager")
def test_it_stays_away_while_the_cpu_multiplies_weights(save, simulate, rates, monkeypatch):
    """Its room would change which weights those are, and so the bits."""
    rates(bus=1e8)
    monkeypatch.setattr(self_draft, "LEAST_GAIN", 0)
    folder = save(tiny.random_model(num_hidden_layers=4, intermediate_size=184))
    vram = (folder / "model.safetensors").stat().st_size * 9 // 10
    for placement in "gpu", "hybrid":
        simulate(size=vram, delays=0)
        options = Options.parse(vram=vram, placement=placement, max_model_len=32)
        plan = (planner := ModelPlanner.open(str(folder), options)).plan()
        assert bool(plan.cpu and plan.cpu.names) == (placement == "hybrid")
        assert bool(planner.draft) == (placement == "gpu")
