"""How long `--help` takes, and a packed model's first token."""

import subprocess
import sys
import time
from statistics import median

from benchmarks import setting

COMMAND = sys.executable, "-m", "outsize"


def first_output(*arguments: str) -> float:
    started, quiet = time.perf_counter(), subprocess.DEVNULL
    with subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.PIPE, stderr=quiet) as process:
        assert process.stdout
        assert process.stdout.read(1)
        seconds = time.perf_counter() - started
        process.stdout.read()
    return seconds


def main() -> None:
    arguments = setting.parser(__doc__).parse_args()
    setting.print_machine()
    packing = "pack", arguments.model, "--weights=q8", f"--out={arguments.work / 'packed-q8'}"
    packed = subprocess.check_output([*COMMAND, *packing], text=True).strip()
    for name, command, target in (
        ("--help", ["--help"], 0.3),
        ("The first token", ["run", packed, "Why is the sky blue?", "--max-tokens=2"], 5),
    ):
        times = sorted(first_output(*command) for _ in range(5))
        print(
            f"{name}: {median(times):.2f} s ({times[0]:.2f} to {times[-1]:.2f}). "
            f"Target {target} s: {setting.verdict(median(times) < target)}"
        )


if __name__ == "__main__":
    main()
