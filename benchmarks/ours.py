"""Outsize's side of each measurement, through the engine that users get."""

import random
import time
from collections.abc import Sequence

import torch
from torch import Tensor

from outsize import SamplingParams
from outsize.engine.engine import Engine
from outsize.engine.request import Request
from outsize.ops.batch import Batch, Segment


def _submit(engine: Engine, length: int, max_tokens: int, adapter: str | None = None) -> Request:
    """A random prompt, so that the prefix cache cannot help."""
    tokens = random.choices(range(engine.runner.model.vocab_size), k=length)
    params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
    return engine.submit(tokens, params, adapter=adapter)


def prefill(engine: Engine, tokens: int) -> float:
    start = time.perf_counter()
    _submit(engine, tokens, 1)
    while engine.busy:
        engine.step()
    return tokens / (time.perf_counter() - start)


def decode(
    engine: Engine, sequences: int, context: int, tokens: int, adapters: Sequence[str] | None = None
) -> float:
    names = adapters or [None] * sequences
    requests = [_submit(engine, context, 2 * sequences + tokens, name) for name in names]
    while not all(request.result.outputs[0].token_ids for request in requests):
        engine.step()
    start = time.perf_counter()
    made = sum(len(engine.step()) for _ in range(tokens))
    seconds = time.perf_counter() - start
    engine.cancel(*requests)
    return made / seconds


def logprobs(engine: Engine, tokens: Sequence[int], positions: Sequence[int]) -> Tensor:
    """The whole distribution after each of `positions`."""
    runner, rows = engine.runner, []
    pages = [runner.store.kv.allocate() for _ in range(0, len(tokens), 16)]
    for start in range(0, len(tokens), step := runner.plan.step_tokens):
        batch = Batch([Segment(tokens[start : start + step], start, pages)])
        scored = [position - start for position in positions if 0 <= position - start < step]
        rows += [row.clone() for _, row in runner.run(batch, scored)]
    for page in pages:
        runner.store.kv.free(page)
    return torch.stack(rows)
