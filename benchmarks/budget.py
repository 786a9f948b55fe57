"""Peak memory of `outsize run` from an empty cache, and its reply against one with no budget."""

import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks import setting
from outsize.system.sizes import KIB, format_size, parse_size


class Outcome(NamedTuple):
    reply: str
    report: str
    peak: int


@contextmanager
def watching(pid: int) -> Iterator[dict[int, int]]:
    """The kernel's high-water mark of resident memory, for each process of a tree."""
    marks: dict[int, int] = {}
    root, done = psutil.Process(pid), threading.Event()

    def watch() -> None:
        while not done.wait(0.05):
            with suppress(psutil.Error, OSError):
                for process in root, *root.children(recursive=True):
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    if mark := re.search(r"VmHWM:\s*(\d+)", status):
                        marks[process.pid] = int(mark[1]) * KIB

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield marks
    finally:
        done.set()
        watcher.join()


def run(model: str, prompt: str, *options: str) -> Outcome:
    command = [sys.executable, "-m", "outsize", "run", model, prompt, *options]
    pipe = subprocess.PIPE
    with (
        subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True) as process,
        watching(process.pid) as marks,
    ):
        reply, report = process.communicate()
    if process.returncode:
        raise RuntimeError(report)
    return Outcome(reply, report, sum(marks.values()))


def main() -> None:
    parser = setting.parser(__doc__)
    parser.add_argument("--ram", default="1.5GiB")
    arguments = parser.parse_args()
    setting.print_machine()
    arguments.work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=arguments.work) as cache:
        common = (arguments.model, "Why is the sky blue?", "--cache-dir", cache)
        tight, free = run(*common, "--ram", arguments.ram), run(*common)
    for name, outcome in (f"--ram {arguments.ram}", tight), ("No budget", free):
        speeds = outcome.report.splitlines()[-1]
        print(f"{name}: peak {format_size(outcome.peak)} ({outcome.peak:,} bytes). {speeds}")
    print(f"Within the budget: {setting.verdict(tight.peak < parse_size(arguments.ram, '--ram'))}")
    print(f"The same reply: {setting.verdict(tight.reply == free.reply)}")


if __name__ == "__main__":
    main()
