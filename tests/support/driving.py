"""Short ways to use the product."""

import json
import subprocess
import sys
from unittest import mock

import pytest
import torch

from outsize import LLM, OutsizeError, SamplingParams
from outsize.planning import planner

COMMAND = [sys.executable, "-m", "outsize"]


def greedy(max_tokens=8, **fields):
    return SamplingParams(temperature=0, max_tokens=max_tokens, **fields)


def ids(tokens):
    return {"prompt_token_ids": list(tokens)}


def signature(model, **options):
    """Stands for everything that a model computes."""
    with LLM(model, **options) as llm:
        (output,) = llm.generate("Why?", greedy(ignore_eos=True))[0].outputs
    return output.token_ids, output.cumulative_logprob


def prompt_logprobs(llm, tokens, vocab_size):
    """The whole distribution after each token but the last."""
    (result,) = llm.generate(ids(tokens), greedy(0, prompt_logprobs=vocab_size))
    rows = result.prompt_logprobs[1:]
    return torch.tensor([[row[token].logprob for token in range(vocab_size)] for row in rows])


def smallest_budget(attempt):
    """To the byte, for what `attempt(ram)` does."""
    with (
        mock.patch.object(planner, "too_small", wraps=planner.too_small) as refusal,
        pytest.raises(OutsizeError, match="smallest budget"),
    ):
        attempt(1)
    return refusal.call_args.args[1]


def outsize(*arguments, **options):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, timeout=600, check=False, **options
    )


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def flip_byte(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 0x10]))
