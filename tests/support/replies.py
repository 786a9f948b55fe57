"""Several sampled replies at once, to compare between devices."""

import random
from contextlib import closing
from dataclasses import replace

import pytest

from outsize import LLM, OutsizeError, SamplingParams
from outsize.engine.engine import Engine
from outsize.planning import gpu
from outsize.runtime.options import Options
from support import tiny

TOKENS = random.Random(0).choices(range(tiny.VOCAB_SIZE), k=560)
PARAMS = SamplingParams(n=2, seed=1, max_tokens=6, logprobs=2, ignore_eos=True)
PLAIN = replace(PARAMS, logprobs=None, temperature=0.7)  # A GPU samples these itself.


def replies(folder, prompts=(TOKENS, TOKENS[:300], TOKENS[5:9]), adapter=None, **options):
    """Also gives the closed engine."""
    with closing(Engine.open(str(folder), Options.parse(**options))) as engine:
        requests = [
            engine.submit(
                prompt, PLAIN if place % 2 else PARAMS, adapter=None if place % 2 else adapter
            )
            for place, prompt in enumerate(prompts)
        ]
        while engine.busy:
            engine.step()
    return [request.result.outputs for request in requests], engine


def least(option, folder, monkeypatch, **options):
    """The smallest budget, to the byte."""
    module, name = (gpu, "too_small") if option == "vram" else (gpu.planner, "too_small")
    with monkeypatch.context() as patch:
        patch.setattr(module, name, lambda _, size: OutsizeError(size))
        with pytest.raises(OutsizeError) as refusal:
            LLM(folder, **options | {option: 1})
    return refusal.value.args[0]
