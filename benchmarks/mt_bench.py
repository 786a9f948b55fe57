"""The first question of each of MT-Bench's 8 categories (Zheng et al., 2023), one at a time."""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks import setting
from outsize import CompletionOutput, SamplingParams
from outsize.engine.engine import Engine


class Replies(NamedTuple):
    tokens: list[list[int]]
    logprobs: list[float]
    seconds: float  # Of decoding: from each reply's first token to its last.

    @property
    def tokens_per_second(self) -> float:
        return sum(len(reply) - 1 for reply in self.tokens) / self.seconds


def parser(description: str | None) -> argparse.ArgumentParser:
    result = setting.parser(description)
    result.add_argument("--questions", type=Path, required=True, help="MT-Bench's question.jsonl")
    result.add_argument("--max-tokens", type=int, default=128)
    return result


def questions(arguments: argparse.Namespace) -> list[str]:
    firsts: dict[str, str] = {}
    for row in map(json.loads, arguments.questions.read_text().splitlines()):
        firsts.setdefault(row["category"], row["turns"][0])
    return list(firsts.values())


def submit(engine: Engine, question: str, max_tokens: int) -> CompletionOutput:
    prompt = engine.template.prompt([{"role": "user", "content": question}]).tokens
    return engine.submit(
        prompt, SamplingParams(temperature=0, max_tokens=max_tokens)
    ).result.outputs[0]


def answer(
    engine: Engine,
    arguments: argparse.Namespace,
    decoding: Callable[[bool], object] = lambda begins: None,
) -> Replies:
    outputs, seconds = [], 0.0
    for question in questions(arguments):
        outputs.append(output := submit(engine, question, arguments.max_tokens))
        while not output.token_ids:
            engine.step()
        decoding(True)
        started = time.perf_counter()
        while engine.busy:
            engine.step()
        seconds += time.perf_counter() - started
        decoding(False)
    return Replies([o.token_ids for o in outputs], [o.cumulative_logprob for o in outputs], seconds)
