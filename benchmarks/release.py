"""This checkout's speed and bits against an earlier release's, in interleaved rounds."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import setting, tuning_runs
from benchmarks.release_side import Timing, Work

MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# Each case's tries in a round, and the least ratio of speeds that it aims for.
CASES = dict.fromkeys(["prefill", "decode", "streamed", "moe"], (2, 0.95))
CASES |= {"training": (1, 0.95), "rollouts": (1, 1.3), "lora-rollouts": (1, 1.3)}


def packed(python: str, model: str, work: Path) -> Path:
    """By the release, so that both sides read the same file."""
    if not (out := work / f"{model.rpartition('/')[2]}-q8").exists():
        command = [python, "-m", "outsize", "pack", model, "--weights", "q8", "--out", str(out)]
        subprocess.run(command, check=True)
    return out


@contextmanager
def started(python: str, arguments: list[Any], cache: Path) -> Iterator[Work]:
    script = Path(__file__).with_name("release_side.py")
    with subprocess.Popen(
        [python, "-P", script, *arguments],  # -P, or this folder's modules would hide libraries.
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"OUTSIZE_CACHE": str(cache)},
    ) as side:

        def run() -> Timing:
            print(file=side.stdin, flush=True)
            return json.loads(side.stdout.readline())

        side.stdout.readline()
        yield run


def compare(case: str, theirs: Work, ours: Work, rounds: int) -> None:
    """Others on the host only ever add time, so a round counts each side's best try."""
    (tries, target), same = CASES[case], True
    times: dict[Work, list[float]] = {theirs: [], ours: []}
    for turn in range(rounds * tries):
        results = []
        for side in (theirs, ours) if turn % 2 else (ours, theirs):
            seconds, result = side()
            times[side].append(seconds)
            results.append(result)
        same &= results[0] == results[1]
    before, now = (np.reshape(each, (rounds, tries)).min(1) for each in times.values())
    ratio = np.median(ratios := before / now)
    print(
        f"{case}: {np.median(now):.2f} s against {np.median(before):.2f}, {ratio:.2f} times the "
        f"speed ({ratios.min():.2f} to {ratios.max():.2f}), with {'the same' if same else 'OTHER'} "
        f"bits. Target {target}: {setting.verdict(ratio >= target)}",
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
    for case in arguments.cases:
        given = [case, work, *models, arguments.gsm8k]
        with (
            started(arguments.python, given, work / "cache-release") as theirs,
            started(sys.executable, given, work / "cache-checkout") as ours,
        ):
            compare(case, theirs, ours, arguments.rounds)


if __name__ == "__main__":
    main()
