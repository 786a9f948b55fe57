"""Outsize's whole distributions, for measures of quality."""

from collections.abc import Sequence

import torch
from torch import Tensor

from outsize.engine.engine import Engine
from outsize.ops.batch import Batch, Segment


def logprobs(engine: Engine, tokens: Sequence[int], positions: Sequence[int]) -> Tensor:
    """The whole distribution after each of `positions`."""
    runner, rows = engine.runner, []
    pages = [runner.store.kv.allocate() for _ in range(0, len(tokens), 16)]
    for start in range(0, len(tokens), step := runner.plan.step_tokens):
        batch = Batch([Segment(tokens[start : start + step], start, pages)])
        scored = [position - start for position in positions if 0 <= position - start < step]
        rows += [row.logprobs.clone() for row in runner.run(batch, scored)]
    for page in pages:
        runner.store.kv.free(page)
    return torch.stack(rows)
