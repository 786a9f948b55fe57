"""Decoding with speculation and compression against neither: the speed, and the same output."""

import argparse
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from statistics import median

from benchmarks import mt_bench, setting
from benchmarks.budget import watching
from outsize.engine.engine import Engine
from outsize.runtime.options import Options
from outsize.system.sizes import format_size


def run(arguments: argparse.Namespace, speculation: str) -> mt_bench.Replies:
    draft = arguments.draft if speculation == "auto" else None
    options = Options.parse(
        ram=arguments.ram,
        weights=arguments.weights,
        speculation=speculation,
        draft=draft,
        compression=speculation,
    )
    with watching(os.getpid()) as marks, closing(Engine.open(arguments.model, options)) as engine:
        replies = mt_bench.answer(engine, arguments)
        drafted = dict(engine.speculator.draft_tokens) if engine.speculator else {}
    peak = format_size(sum(marks.values()))
    print(
        f"  {speculation}: {replies.tokens_per_second:.2f} tokens/s, {peak}, {drafted}", flush=True
    )
    return replies


def in_turns(arguments: argparse.Namespace) -> None:
    """With no budget, two engines can take steps in turn, so a machine's drift favours neither."""
    settings = {"draft": arguments.draft}, {"speculation": "off"}
    engines = [
        Engine.open(arguments.model, Options.parse(weights=arguments.weights, **each))
        for each in settings
    ]
    seconds, same = [0.0, 0.0], True
    for question in mt_bench.questions(arguments):
        outputs = [mt_bench.submit(engine, question, arguments.max_tokens) for engine in engines]
        while busy := [side for side in (0, 1) if engines[side].busy]:
            side = min(busy, key=lambda side: len(outputs[side].token_ids))
            decoding, started = bool(outputs[side].token_ids), time.perf_counter()
            engines[side].step()
            seconds[side] += decoding * (time.perf_counter() - started)
        same &= outputs[0] == outputs[1]
    ratio, drafted = seconds[1] / seconds[0], dict(engines[0].speculator.draft_tokens)
    print(f"The same tokens and log-probabilities: {setting.verdict(same)}")
    print(f"{ratio:.2f} times as fast, {drafted}. Target 0.95: {setting.verdict(ratio >= 0.95)}")


def main() -> None:
    parser = mt_bench.parser(__doc__)
    parser.add_argument("--ram", default="2GiB", help="or none")
    parser.add_argument("--weights")
    parser.add_argument("--draft")
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    setting.print_machine()
    if arguments.ram == "none":
        in_turns(arguments)
        return
    # Each has its own process, and so its own budget.
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        modes = ["auto", "off"] * arguments.rounds
        runs = [pool.submit(run, arguments, mode).result() for mode in modes]
    ratios = [off.seconds / auto.seconds for auto, off in zip(runs[::2], runs[1::2], strict=True)]
    ratio, target = median(ratios), 3
    same = all(each[:2] == runs[0][:2] for each in runs)
    print(f"The same tokens and log-probabilities: {setting.verdict(same)}")
    print(
        f"{ratio:.2f} times as fast (rounds {min(ratios):.2f} to {max(ratios):.2f}). "
        f"Target {target}: {setting.verdict(ratio >= target)}"
    )


if __name__ == "__main__":
    main()
