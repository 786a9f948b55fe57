"""Two ranks against one: of one thread each, and then with too little memory for one."""

import argparse
import random
import re
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks import setting, tuning_runs
from benchmarks.server import COMMAND, Server

TORCHRUN = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
TWO = *TORCHRUN, "-m", "outsize", "--"
STREAMS, STEPS = 64, 10
Rate = Callable[[], float]


def compare(name: str, one: Rate, two: Rate, rounds: int, target: float) -> None:
    pairs = [(setting.undisturbed(one), setting.undisturbed(two)) for _ in range(rounds)]
    alone, together = map(median, zip(*pairs, strict=True))
    ratios = sorted(b / a for a, b in pairs)
    print(
        f"{name}, tokens/s: {together:.1f} against {alone:.1f}. The rounds' median is "
        f"{median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f}); target {target}x: "
        f"{setting.verdict(median(ratios) >= target)}",
        flush=True,
    )


def seconds(server: Server, prompts: list[list[int]], max_tokens: int) -> float:
    body = {"model": "m", "prompt": prompts, "max_tokens": max_tokens, "temperature": 0}
    started = time.perf_counter()
    server.http.post("/v1/completions", json=body | {"ignore_eos": True}).raise_for_status()
    return time.perf_counter() - started


def prefill(server: Server) -> Rate:
    return lambda: 512 / seconds(server, [random.choices(range(30_000), k=512)], 1)


def decode(server: Server) -> Rate:
    """Less a short run, which takes out the prompts, and the filling of a pipeline."""

    def taken(steps: int) -> float:
        return seconds(server, [[9 + n] for n in range(STREAMS)], steps)

    return lambda: STREAMS * STEPS / (taken(2 + STEPS) - taken(2))


def serving(arguments: argparse.Namespace) -> None:
    options = "--threads=1", "--served-model-name=m", "--speculation=off", "--no-prompt-cache"
    for weights in arguments.weights or ("original", "q8"):
        given = arguments.model, f"--weights={weights}", *options, "--target-tpot=1000s"
        with Server(*given) as one:
            for name, mode, work in (
                (f"Pipeline, {weights}, decode of {STREAMS}", "pipeline", decode),
                (f"Tensor, {weights}, prefill of 512", "tensor", prefill),
            ):
                with ExitStack() as stack:
                    two = Server(*given, f"--parallel={mode}", command=TWO)
                    stack.callback(two.stop)
                    for server in one, two:  # Memory is touched for the first time.
                        seconds(server, [[9 + n] * 2 for n in range(STREAMS)], 1)
                    compare(name, work(one), work(two), arguments.rounds, 1.6)


def training(arguments: argparse.Namespace) -> None:
    def rate(*launcher: str) -> float:
        options = "--threads=1", "--max-steps=3", "--save-steps=0"
        with tempfile.TemporaryDirectory(dir=arguments.work) as out:
            words = tuning_runs.command(
                tuning_runs.SMALL_MODEL, arguments.gsm8k, Path(out), *options
            )
            tuning_runs.watch([*launcher, *words[3:], "--parallel=data"] if launcher else words)
            return tuning_runs.Run(tuning_runs.read_steps(Path(out)), 0, "").tokens_per_second

    compare("Data, all of the 135M", rate, lambda: rate(*TWO), arguments.rounds, 1.6)


def pooling(arguments: argparse.Namespace) -> None:
    given = "run", arguments.model, "Why is the sky blue?", "--max-tokens=24", "--ram=2.5GiB"
    replies, reports = set(), {}

    def rate(*words: str) -> float:
        reply, report, _ = tuning_runs.watch([*words, "--speculation=off", "--compression=off"])
        replies.add(reply)
        reports[words] = re.findall(r".*weights.*", report)
        return float(re.findall(r"Reply: \d+ tokens at ([\d.]+)", report)[0])

    one, two = (lambda: rate(*COMMAND, *given)), lambda: rate(*TWO, *given, "--parallel=tensor")
    compare("Tensor in 2.5 GiB each, decode", one, two, arguments.rounds, 2)
    print(*(line for lines in reports.values() for line in lines), sep="\n")
    print(f"The same reply every time: {setting.verdict(len(replies) == 1)}")


def main() -> None:
    parts = {part.__name__: part for part in (serving, training, pooling)}
    parser = tuning_runs.parser(__doc__)
    parser.add_argument("--part", action="append", choices=parts, help="default: all of them")
    parser.add_argument("--weights", action="append", help="default: original and q8")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    setting.print_machine()
    for name in arguments.part or parts:
        parts[name](arguments)


if __name__ == "__main__":
    main()
