"""What `outsize plan` predicts, against what `outsize bench` and `outsize train` then measure."""

import json
import random
import subprocess
import tempfile
from pathlib import Path

from benchmarks import setting
from benchmarks.resident import MIXTURE, SMALL
from benchmarks.server import COMMAND

LARGE = setting.MODEL
SERVING = [
    (SMALL, "--weights=q8"),
    (SMALL, "--weights=original"),
    (MIXTURE, "--weights=q8"),
    (LARGE, "--weights=q4"),
    (LARGE, "--weights=q8", "--ram=1.5GiB"),
    (LARGE, "--weights=original", "--ram=2.5GiB", "--compression=off"),
]
TRAINING = [
    (SMALL,),
    (SMALL, "--ram=1.25GiB"),
    (LARGE, "--weights=q8", "--lora-rank=16", "--ram=2GiB"),
]
TOLERANCE = 0.2


def outsize(*arguments: object) -> str:
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, check=True
    ).stdout


def report(given: tuple[str, ...], work: str, predicted: float, measured: float) -> bool:
    close = abs(predicted / measured - 1) <= TOLERANCE
    print(
        f"{Path(given[0]).name} {' '.join(given[1:])}, {work}: predicted {predicted:.1f}, measured "
        f"{measured:.1f}, {predicted / measured - 1:+.0%}: {setting.verdict(close)}",
        flush=True,
    )
    return close


def serving(given: tuple[str, ...]) -> list[bool]:
    """`bench` prints the plan's prediction, made before it times anything."""
    sizes = (
        "--prompt-tokens=256",
        "--context=32",
        "--batch=1,8",
        "--rounds=1" if given[0] == LARGE else "--rounds=3",
    )
    lines = json.loads(outsize("bench", *given, *sizes, "--json"))["lines"]
    return [
        report(given, each["work"], each["predicted"], each["tokens_per_second"]) for each in lines
    ]


def training(given: tuple[str, ...], work: Path) -> bool:
    given_all = *given, "--batch-size=2", "--max-length=192"
    predicted = json.loads(outsize("plan", *given_all, "--train", "--json"))["tokens_per_second"]
    with tempfile.TemporaryDirectory(dir=work) as folder:
        rows, out = Path(folder) / "rows.jsonl", Path(folder) / "out"
        texts = (" ".join(random.choices(["one", "two", "three"], k=300)) for _ in range(6))
        rows.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        outsize("train", *given_all, "--data", rows, "--out", out, "--save-steps=0")
        steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()][1:]
    return report(
        given,
        "training",
        predicted,
        sum(s["tokens"] for s in steps) / sum(s["seconds"] for s in steps),
    )


def main() -> None:
    work = setting.parser(__doc__, with_model=False).parse_args().work
    work.mkdir(parents=True, exist_ok=True)
    setting.print_machine()
    close = [each for given in SERVING for each in serving(given)]
    close += [training(given, work) for given in TRAINING]
    print(
        f"{sum(close)} of {len(close)} are within {TOLERANCE:.0%}. Target 12: "
        f"{setting.verdict(sum(close) >= 12)}"
    )


if __name__ == "__main__":
    main()
