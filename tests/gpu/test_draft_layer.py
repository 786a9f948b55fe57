"""A checkpoint's layer for multi-token prediction, on the simulated accelerator."""

from contextlib import closing

import pytest
from support import draft_layers
from support.driving import greedy
from support.marks import thorough

from outsize.engine.engine import Engine
from outsize.memory import weight
from outsize.planning import self_draft
from outsize.runtime.model_planner import ModelPlanner
from outsize.runtime.options import Options


@pytest.fixture(autouse=True)
def always_drafts(small_reserves, eager, monkeypatch):
    monkeypatch.setattr(self_draft, "LEAST_LAYER_GAIN", 0)
    monkeypatch.setattr(weight, "SLAB_BYTES", 16384)  # For matrices as wide as all the streams.


@pytest.mark.parametrize(
    ("family", "placement", "share"),
    [
        ("glm4_moe", "gpu", 9),
        thorough("glm4_moe", "dynamic", 1.2),
        thorough("qwen3_5_text", "gpu", 1.2),
        *(thorough(family, "gpu", 9) for family in draft_layers.FAMILIES if family != "glm4_moe"),
    ],
)
def test_it_drafts_as_on_a_cpu(family, placement, share, tmp_path, simulate, rates):
    """Five sequences of single tokens are padded to eight. `share` is of the checkpoint's size."""
    rates(bus=1e10)
    folder = draft_layers.save(tmp_path / "model", family)
    vram = int((folder / "model.safetensors").stat().st_size * share)

    def reply(**given):
        options = Options.parse(max_model_len=32, kv_cache="f32", **given)
        params = greedy(7, logit_bias=dict.fromkeys([5, 6], 20))
        with closing(Engine.open(str(folder), options)) as engine, draft_layers.watching() as seen:
            assert bool(engine.runner.plan.streamed) == (share < 2 and "vram" in given)
            requests = [engine.submit([4, token], params) for token in range(7, 12)]
            while engine.busy:
                engine.step()
        return [each.result.outputs[0] for each in requests], {(*t, n): x for t, n, x in seen}

    device = simulate(size=vram, delays=0)
    plain, drafting = (
        reply(vram=vram, placement=placement, speculation=x) for x in ("off", "auto")
    )
    assert device.used == 0
    assert [each.token_ids for each in drafting[0]] == [each.token_ids for each in plain[0]]
    assert placement == "dynamic" or drafting[0] == plain[0]
    expected = reply(device="cpu")[1]
    assert len(shared := expected.keys() & drafting[1].keys()) > 10
    assert all((drafting[1][key] - expected[key]).abs().max() < 1e-3 for key in shared)


def test_it_stays_away_while_the_cpu_multiplies_weights(tmp_path, simulate, rates):
    """Its room would change which weights those are, and so the bits."""
    rates(bus=1e8)
    folder = draft_layers.save(tmp_path / "model", "qwen3_5_text")
    vram = int((folder / "model.safetensors").stat().st_size * 1.2)
    for placement in "gpu", "hybrid":
        simulate(size=vram, delays=0)
        options = Options.parse(vram=vram, placement=placement, max_model_len=32)
        (planner := ModelPlanner.open(str(folder), options)).plan()
        assert bool(planner.other_draft) == (placement == "gpu")
