"""RoPE with three axes, against the positions that `transformers` gives Qwen's images."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch
from support import tiny
from support.bench import ISAS, Bench
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5Model

from outsize.engine.engine import Engine
from outsize.errors import ModelError
from outsize.models.config import Config
from outsize.models.rope import build_rotary
from outsize.ops.batch import Batch, Grid, Segment
from outsize.runtime.options import Options

GRIDS = [Grid(3, 2, 5), Grid(15, 4, 3)]
LENGTH = 34
ROPE = {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 1.0}


def positions():
    """[3, 1, LENGTH]."""
    kinds = torch.zeros(1, LENGTH, dtype=torch.int)
    for start, rows, columns, _ in GRIDS:
        kinds[0, start : start + rows * columns] = 1
    with torch.device("meta"):
        model = Qwen3_5Model(
            Qwen3_5Model.config_class(
                text_config={"num_hidden_layers": 1},
                vision_config={"depth": 1, "spatial_merge_size": 1},
            )
        )
    sizes = torch.tensor([[1, grid.rows, grid.columns] for grid in GRIDS])
    return model.get_rope_index(kinds.long(), kinds, sizes)[0]


def table(rotary, *segments):
    return Bench().native(ISAS[0], 1).rope_table(rotary, Batch(segments))


def segment(start, end, grids=GRIDS):
    return Segment([0] * (end - start), start, range(9), grids=grids)


@pytest.fixture(scope="module")
def model():
    rope = ROPE | {"mrope_section": [5, 2, 1]}
    return tiny.random_model("qwen3_5_text", rope_parameters=rope, layer_types=["full_attention"])


@pytest.mark.parametrize("group", [1, 4])
def test_tables(model, group):
    rotary = replace(build_rotary(Config(model.config.to_dict()), 16), group=group)
    firsts = positions()[..., torch.arange(LENGTH) // group * group]
    cosines, sines = model.model.rotary_emb(torch.zeros(1), firsts)
    whole = table(rotary, segment(0, LENGTH))
    torch.testing.assert_close(whole, torch.cat([cosines[0, :, :8], sines[0, :, :8]], 1))
    text = table(rotary, segment(5, 20, ()))
    mixed = table(rotary, segment(17, 30), segment(5, 20, ()), segment(6, 7))
    assert torch.equal(mixed, torch.cat([whole[17:30], text, whole[6:7]]))


def test_chunks_and_replays_follow_the_grids(model, save):
    tokens = torch.randint(tiny.VOCAB_SIZE, [LENGTH], generator=torch.Generator().manual_seed(0))

    def run(step, grids):
        kv, rows = runner.store.kv, []
        pages = [kv.allocate() for _ in range(3)]
        for start in range(0, LENGTH, step):
            own = tokens[start : start + step].tolist()
            batch = Batch([Segment(own, start, pages, grids=grids)])
            rows += [row.logprobs.tolist() for row in runner.run(batch, range(len(own)))]
        for page in pages:
            kv.free(page)
        return rows

    with closing(Engine.open(str(save(model)), Options.parse(kv_cache="f32"))) as engine:
        runner = engine.runner
        plain, whole = run(1, ()), run(LENGTH, GRIDS)
        assert run(1, GRIDS) == run(7, GRIDS) == whole != plain == run(1, ())
    with torch.no_grad():
        expected = model(tokens[None], position_ids=positions()).logits[0].log_softmax(-1)
    torch.testing.assert_close(torch.tensor(whole), expected, rtol=0, atol=3e-4)


def test_bad_sections_are_refused():
    config = {"model_type": "qwen3_5_text", "rope_parameters": ROPE | {"mrope_section": [1, 2]}}
    with pytest.raises(ModelError, match="mrope_section"):
        build_rotary(Config(config), 16)
