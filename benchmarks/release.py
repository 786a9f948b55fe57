"""This checkout's speed and bits against an earlier release's, in interleaved rounds."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import setting, tuning_runs

MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"
CASES = "prefill", "decode", "streamed", "moe", "training", "rollouts", "lora-rollouts"
LEAST_RATIO = 0.95


def packed(python: str, model: str, work: Path) -> Path:
    """By the release, so that both sides read the same file."""
    if not (out := work / f"{model.rpartition('/')[2]}-q8").exists():
        command = [python, "-m", "outsize", "pack", model, "--weights", "q8", "--out", str(out)]
        subprocess.run(command, check=True)
    return out


def run_case(side: subprocess.Popen[str], case: str) -> tuple[float, Any]:
    assert side.stdin
    assert side.stdout
    print(case, file=side.stdin, flush=True)
    seconds, result = json.loads(side.stdout.readline())
    return seconds, result


def compare(sides: list[subprocess.Popen[str]], case: str, rounds: int) -> None:
    times: list[list[float]] = [[], []]
    results = []
    for turn in range(rounds):
        for side in (0, 1) if turn % 2 else (1, 0):
            seconds, result = run_case(sides[side], case)
            times[side].append(seconds)
            results.append(result)
    ratios = [theirs / ours for theirs, ours in zip(*times, strict=True)]
    same = all(result == results[0] for result in results)
    print(
        f"{case}: {median(times[1]):.2f} s against {median(times[0]):.2f}, {median(ratios):.2f} "
        f"times the speed ({min(ratios):.2f} to {max(ratios):.2f}), with "
        f"{'the same' if same else 'OTHER'} bits. "
        f"Target {LEAST_RATIO}: {setting.verdict(median(ratios) >= LEAST_RATIO)}",
        flush=True,
    )


def main() -> None:
    parser = tuning_runs.parser(__doc__)
    parser.add_argument("--python", required=True, help="one that has the release installed")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    arguments = parser.parse_args()
    setting.print_machine()
    (work := arguments.work).mkdir(parents=True, exist_ok=True)
    models = [packed(arguments.python, model, work) for model in (arguments.model, MOE)]
    script = [Path(__file__).with_name("release_side.py"), work, *models, arguments.gsm8k]
    with ExitStack() as stack:
        sides = [
            stack.enter_context(
                subprocess.Popen(
                    [python, "-P", *script],  # -P, or this folder's modules would hide libraries.
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                    env=os.environ | {"OUTSIZE_CACHE": str(work / f"cache-{name}")},
                )
            )
            for name, python in (("release", arguments.python), ("checkout", sys.executable))
        ]
        for case in arguments.cases:
            compare(sides, case, arguments.rounds)


if __name__ == "__main__":
    main()
