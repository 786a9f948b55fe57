"""`outsize tune`, on kernels whose speed and bits follow their tile in a known way."""

import json
import re
import time
from pathlib import Path

import pytest
import torch

from outsize import LLM
from outsize.gpu import cuda, tuner
from outsize.gpu.triton.tuning import MatmulShape, MatmulTile, candidates
from outsize.kernels.types import token_class

DEFAULT, SHAPE = MatmulTile(64, 16, 1, 4, 1), MatmulShape("f32", 72, 136, 16, True, False)
FIRST, WRONG, TOO_LARGE, BEST, *_ = candidates(SHAPE)


class Rigged:
    """The fastest tile rounds in its own way, and another does not fit the card."""

    seconds = 0.0

    def __init__(self, tiles):
        self._tiles = {} if tiles is None else tiles

    def matmul(self, x, prepared, pairs, epilogue=None):
        matrix = pairs[0][0]
        sizes = matrix.rows, matrix.columns, token_class(len(x))
        tile = self._tiles.setdefault(MatmulShape(matrix.format.name, *sizes, True, False), DEFAULT)
        if tile == TOO_LARGE:
            raise RuntimeError("out of resource: shared memory")
        Rigged.seconds = {FIRST: 0.8, WRONG: 0.1, BEST: 0.5}.get(tile, 1.0)
        for _, out in pairs:
            out.fill_(1.0)
        pairs[-1][1][-1, -1] += 2**-23 * (tile == WRONG)

    def gated_matmul(self, x, prepared, matrices, function, out, also):
        out.fill_(1.0)

    def prepare(self, *_):
        pass


@pytest.fixture
def device(simulate, monkeypatch):
    device = simulate(delays=0)
    monkeypatch.setattr(device, "kernels", lambda portable=False, tiles=None: Rigged(tiles))
    monkeypatch.setattr(tuner, "replayed_seconds", lambda _, work: work() and Rigged.seconds)
    monkeypatch.setattr(cuda, "is_present", lambda: True)
    monkeypatch.setattr(tuner, "MOST_COPIES", 1)
    return device


def test_it_keeps_the_fastest_tile_that_has_the_same_bits(device, tiny_folder, call, cache_dir):
    done = call("tune", tiny_folder)
    assert done.code == 0, done.err
    tiles = tuner.read_tiles(cache_dir, device)
    assert tiles[SHAPE] == BEST
    assert {shape.tokens for shape in tiles} == {16}  # No other tile was any faster.
    assert done.out.count("2.00x") == len(tiles)
    assert int(re.search(r"of which (\d+) changed bits", done.out)[1]) >= len(tiles)


def test_it_stops_at_its_time_limit(device, tiny_folder, call, monkeypatch):
    now = [0.0]

    def slowly(_, work):
        now[0] += 10
        return work() and Rigged.seconds

    monkeypatch.setattr(tuner, "replayed_seconds", slowly)
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    assert call("tune", tiny_folder, "--time-limit", "200s").code == 0
    assert 180 <= now[0] <= 220


def test_a_model_then_starts_with_them(tiny_folder, simulate, cache_dir, monkeypatch):
    device, given = simulate(delays=0), []
    tuner.write_tiles(cache_dir, device, {SHAPE: BEST})
    kernels = device.kernels
    monkeypatch.setattr(device, "kernels", lambda *own: given.append(own[1]) or kernels(*own))
    LLM(tiny_folder, device="cuda").close()
    LLM(tiny_folder, portable_math=True).close()
    assert given == [{SHAPE: BEST}, None]


def test_the_stored_format_opens_and_nothing_else_is_misread(simulate, cache_dir, monkeypatch):
    device, path = simulate(), cache_dir / tuner.TILES_FILE
    stored = json.loads((Path(__file__).parents[1] / "fixtures" / "gpu-tiles-v1.json").read_text())
    monkeypatch.setattr(tuner, "_label", lambda device: "a card")
    cache_dir.mkdir()

    def read(content):
        path.write_text(content if type(content) is str else json.dumps(content))
        return tuner.read_tiles(cache_dir, device)

    assert read(stored) == {SHAPE: MatmulTile(64, 16, 4, 4, 3, False)}
    strange = [[list(SHAPE), [48, 16, 1, 4, 1, False]]]
    for cards in {"another": stored["cards"]["a card"]}, {"a card": strange}, {"a card": [1]}, []:
        assert read(stored | {"cards": cards}) == {}
    assert read(stored | {"version": 2}) == read("{") == read("[]") == {}


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is one")
def test_without_a_gpu_it_says_so(tiny_folder, call):
    done = call("tune", tiny_folder)
    assert (done.code, done.out) == (1, "")
    assert "Only a GPU has anything to tune" in done.err


def test_replayed_time_is_that_of_the_device(simulate):
    device = simulate(delays=0)
    seconds = tuner.replayed_seconds(device, lambda: device.present.add(lambda: None, 0.01))
    assert 0.009 < seconds < 0.1
