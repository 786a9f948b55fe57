"""Decoding with `--speculation auto` against `off`: its speed, and that its output is the same."""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing

from benchmarks import mt_bench, setting
from benchmarks.budget import watching
from outsize.engine.engine import Engine
from outsize.runtime.options import Options
from outsize.sizes import format_size


def run(arguments: argparse.Namespace, speculation: str) -> mt_bench.Replies:
    draft = arguments.draft if speculation == "auto" else None
    ram = None if arguments.ram == "none" else arguments.ram
    options = Options.parse(ram, weights=arguments.weights, speculation=speculation, draft=draft)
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
    arguments = parser.parse_args()
    setting.print_machine()
    # Each has its own process, and so its own budget.
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        auto, off = (pool.submit(run, arguments, mode).result() for mode in ("auto", "off"))
    ratio, target = off.seconds / auto.seconds, 0.95 if arguments.ram == "none" else 3
    print(f"The same tokens and log-probabilities: {setting.verdict(auto[:2] == off[:2])}")
    print(f"{ratio:.2f} times as fast. Target {target}: {setting.verdict(ratio >= target)}")


if __name__ == "__main__":
    main()
