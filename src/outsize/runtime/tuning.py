"""Tunes a GPU's matmuls for one model's shapes."""

import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from outsize.formats.layouts import F16
from outsize.gpu import tuner
from outsize.gpu.device import Device
from outsize.gpu.problems import ExpertsProblem, MatmulProblem, TiledProblem
from outsize.kernels.types import TOKEN_CLASSES, token_class
from outsize.models.model import Model
from outsize.runtime.model_problems import model_problems

_BUSY_EXPERTS, _MOST_ROWS, _MOST_BYTES = 64, 32768, 1 << 29  # Enough to fill any card.


def tune(model: Model, device: Device, cache_root: Path, seconds: float) -> Iterator[tuner.Trial]:
    """Saves each gain as it is found. Time that a problem leaves over goes to the later ones."""
    end, tiles = time.monotonic() + seconds, tuner.read_tiles(cache_root, device)
    problems = timed_problems(model)
    for done, problem in enumerate(problems):
        if (left := end - time.monotonic()) <= 0:
            return
        # The first also compile for the others, so they get twice an equal share.
        until = end - left + left * min(1, 2 / (len(problems) - done))
        for trial in tuner.search(device, problem, until):
            if trial.accepted:
                tiles[trial.shape] = trial.tile
                tuner.write_tiles(cache_root, device, tiles)
            yield trial


def timed_problems(model: Model) -> list[TiledProblem]:
    """Its matmuls as they are in use: those of decoding, and then from the most tokens down."""
    found: list[TiledProblem] = []
    for problem in model_problems(model, F16):
        if isinstance(problem, ExpertsProblem):
            layer, size = model.moe_layers[0], problem.tile_tokens
            busy = (1, layer.top_k) if size == TOKEN_CLASSES[0] else (size * 3 // 4, _BUSY_EXPERTS)
            experts = min(busy[1], len(layer.gates), _MOST_BYTES // (problem.weight_bytes // 2))
            found.append(replace(problem, tokens=busy[0], experts=max(1, experts)))
        elif isinstance(problem, MatmulProblem):
            tokens = 1 if problem.tokens == 1 else token_class(problem.tokens)
            rows = tuple(min(each, _MOST_ROWS + each % 32) for each in problem.rows)
            found.append(replace(problem, tokens=tokens, rows=rows))
    return sorted(found, key=lambda each: (each.tokens > 1, -each.tokens, -each.weight_bytes))
