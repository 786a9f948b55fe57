"""Decoding with speculation and compression against neither: the speed, and the same output."""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from statistics import median

from benchmarks import mt_bench, setting
from benchmarks.budget import watching
from outsize.engine.engine import Engine
from outsize.runtime.options import Options
from outsize.sizes import format_size


def run(arguments: argparse.Namespace, speculation: str) -> mt_bench.Replies:
    draft = arguments.draft if speculation == "auto" else None
    ram = None if arguments.ram == "none" else arguments.ram
    options = Options.parse(
        ram,
        weights=arguments.weights,
        speculation=speculation,
        draft=draft,
        compression=speculation,
    )
    with watching(os.getpid()) as marks, closing(Engine.open(arguments.model, options)) as engine:
        replies = mt_bench.answer(engine, arguments)
        guesses = dict(engine.speculator.guesses) if engine.speculator else {}
    peak = format_size(sum(marks.values()))
    print(
        f"  {speculation}: {replies.tokens_per_second:.2f} tokens/s, {peak}, {guesses}", flush=True
    )
    return replies


def main() -> None:
    parser = mt_bench.parser(__doc__)
    parser.add_argument("--ram", default="2GiB", help="or none")
    parser.add_argument("--weights")
    parser.add_argument("--draft")
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    setting.print_machine()
    # Each has its own process, and so its own budget.
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        modes = ["auto", "off"] * arguments.rounds
        runs = [pool.submit(run, arguments, mode).result() for mode in modes]
    ratios = [off.seconds / auto.seconds for auto, off in zip(runs[::2], runs[1::2], strict=True)]
    ratio, target = median(ratios), 0.95 if arguments.ram == "none" else 3
    same = all(each[:2] == runs[0][:2] for each in runs)
    print(f"The same tokens and log-probabilities: {setting.verdict(same)}")
    print(
        f"{ratio:.2f} times as fast (rounds {min(ratios):.2f} to {max(ratios):.2f}). "
        f"Target {target}: {setting.verdict(ratio >= target)}"
    )


if __name__ == "__main__":
    main()
