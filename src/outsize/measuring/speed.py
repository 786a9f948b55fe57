"""Times prefill and decoding through the engine that users get, sampling included."""

import random
import time
from collections.abc import Sequence

from outsize.engine.engine import Engine
from outsize.engine.params import SamplingParams
from outsize.engine.request import Request
from outsize.errors import InputError


def prefill(engine: Engine, tokens: int) -> float:
    """The speed of prefill, in tokens a second. `decode` gives the same for decoding."""
    start = time.perf_counter()
    _submit(engine, tokens, 1)
    while engine.busy:
        engine.step()
    return tokens / (time.perf_counter() - start)


def decode(
    engine: Engine, sequences: int, context: int, steps: int, adapters: Sequence[str] | None = None
) -> float:
    plan = engine.runner.plan
    refusal = InputError(
        f"{sequences:,} sequences of {context:,} tokens cannot decode together here. Lower "
        "--batch or --context, or raise --ram."
    )
    if sequences > plan.step_tokens // 2:
        raise refusal
    # Those that are prefilled first go on decoding meanwhile.
    early = 2 + sequences * context // (plan.step_tokens - sequences)
    longest = min(early + steps, plan.max_model_len - context)
    names: Sequence[str | None] = list(adapters or ()) or [None] * sequences
    requests = [_submit(engine, context, longest, name) for name in names]
    while not all(request.result.outputs[0].token_ids for request in requests):
        engine.step()
    start = time.perf_counter()
    made = sum(len(engine.step()) for _ in range(steps))
    seconds = time.perf_counter() - start
    engine.cancel(*requests)
    if made < sequences * steps:
        raise refusal
    return made / seconds


def _submit(engine: Engine, length: int, max_tokens: int, adapter: str | None = None) -> Request:
    """A random prompt, so that the prefix cache cannot help."""
    tokens = random.choices(range(engine.runner.model.vocab_size), k=length)
    params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
    return engine.submit(tokens, params, adapter=adapter)
