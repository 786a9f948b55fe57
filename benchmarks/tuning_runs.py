"""What the training benchmarks share: GSM8K rows, and a watched run of either trainer."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import setting
from benchmarks.budget import watching
from outsize.system.processor import Processor

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Keeping freed memory, on huge pages, spares the peer its page faults and makes it faster.
PEER_ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}


class Run(NamedTuple):
    steps: list[dict[str, Any]]
    peak: int
    report: str

    def total(self, name: str) -> float:
        """Without the first step, which touches fresh memory and has no update to apply."""
        return float(sum(step[name] for step in self.steps[1:]))

    @property
    def tokens_per_second(self) -> float:
        return self.total("tokens") / self.total("seconds")


def parser(description: str | None) -> argparse.ArgumentParser:
    result = setting.parser(description)
    result.add_argument("--gsm8k", type=Path, required=True, help="its training split, as JSONL")
    return result


def command(model: str, gsm8k: Path, out: Path, *options: object) -> list[str]:
    data = ["--data", gsm8k, "--columns", "user=question,assistant=answer", "--no-shuffle"]
    words = ["-m", "outsize", "train", model, *data, "--out", out, *options]
    return [sys.executable, *map(str, words)]


def ours(model: str, arguments: argparse.Namespace, *options: object) -> Run:
    arguments.work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=arguments.work) as out:
        _, report, peak = watch(command(model, arguments.gsm8k, Path(out), *options))
        return Run(read_steps(Path(out)), peak, report)


def peer(model: str, arguments: argparse.Namespace, *options: object) -> Run:
    words = ["-m", "benchmarks.tuning_peer", model, arguments.gsm8k, *options]
    lines, report, peak = watch([sys.executable, *map(str, words)], **PEER_ALLOCATOR)
    return Run([json.loads(line) for line in lines.splitlines()], peak, report)


def read_steps(out: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def fma_gflops(work: Path) -> float:
    """The processor's limit, from a loop that never leaves the registers."""
    work.mkdir(parents=True, exist_ok=True)
    source, program = Path(__file__).with_name("fma_peak.c"), work / "fma_peak"
    flags = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp"]
    subprocess.run(["cc", *flags, source, "-o", program], check=True)
    threads = str(Processor.detect().threads)
    return sorted(float(subprocess.check_output([program, threads])) for _ in range(5))[2]


def watch(words: Sequence[str], **settings: str) -> tuple[str, str, int]:
    pipe = subprocess.PIPE
    with (
        subprocess.Popen(
            words, stdout=pipe, stderr=pipe, text=True, env=os.environ | settings
        ) as process,
        watching(process.pid) as marks,
    ):
        output, report = process.communicate()
    if process.returncode:
        raise RuntimeError(report)
    return output, report, sum(marks.values())
