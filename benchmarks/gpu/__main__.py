"""Checks and times a GPU on generated weights, and writes what it finds to one JSON report.

Each stage is a process of its own with a time limit, so one that fails loses no other's figures.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

import pytest

from benchmarks.gpu import kernels, models, placements, recurrence, sampling, tiles, training
from benchmarks.gpu.bench import Bench, Report
from outsize.gpu import cuda
from outsize.planning.profile import processor_name

STAGE_SECONDS = 420


def tests(bench: Bench) -> None:
    """Every kernel against its reference, and then models' logits, exactness and training."""
    results, cores = bench.scratch / "tests.xml", len(os.sched_getaffinity(0))
    os.environ |= {"OMP_NUM_THREADS": "1", "OUTSIZE_SIMULATE": "1" * bench.simulated}
    own_kernels = () if bench.simulated else ("unpackers", "sampling", "recurrence")
    status = pytest.main(
        [
            *(f"tests/gpu/test_{name}.py" for name in ("hardware", *own_kernels)),
            *("-q", "-m", "", "--tb=short"),
            *("-n", str(min(cores, 12)), "--dist", "worksteal"),
            *("--basetemp", str(bench.scratch / "tests"), "--junitxml", str(results)),
        ]
    )
    cases = list(ElementTree.parse(results).iter("testcase"))
    failed = {
        case.get("name"): fault.get("message")
        for case in cases
        for fault in case
        if fault.tag in ("failure", "error")
    }
    skipped = sum(case.find("skipped") is not None for case in cases)
    bench.report.add("tests", passed=len(cases) - len(failed) - skipped, failed=failed)
    sys.exit(status)


STAGES = {
    "tests": tests,
    "kernels": kernels.measure,
    "sampling": sampling.measure,
    "recurrence": recurrence.measure,
    "tiles": tiles.measure,
    "dense": models.measure_dense,
    "mixture": models.measure_mixture,
    "placements": placements.measure,
    "training": training.measure,
}


def run_stage(name: str, scratch: str) -> str:
    command = [sys.executable, "-m", "benchmarks.gpu", *sys.argv[1:], "--run", name, scratch]
    with subprocess.Popen(command, start_new_session=True) as process:
        try:
            return "failed" if process.wait(STAGE_SECONDS) else "passed"
        except subprocess.TimeoutExpired:
            return "ran out of time"
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--report", type=Path, default=Path("build/gpu-report.json"))
    parser.add_argument(
        "--layers",
        type=int,
        default=32,
        help="of the dense model, of 32. The mixture has the same share of its 40",
    )
    parser.add_argument("--simulate", action="store_true", help="with tiny shapes and no GPU")
    parser.add_argument("--run", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    report = Report(arguments.report)
    if arguments.run:
        name, scratch = arguments.run
        STAGES[name](Bench(report, Path(scratch), arguments.simulate, arguments.layers))
        return
    report.clear()
    gpu = "simulated" if arguments.simulate else cuda.open_device().name
    versions = {name: version(name) for name in ("outsize", "torch", "triton", "transformers")}
    report.add("machine", gpu=gpu, processor=processor_name(), **versions)
    outcomes = []
    for name in arguments.stages:
        started = time.monotonic()
        with tempfile.TemporaryDirectory(dir="build") as scratch:  # /tmp may be in memory.
            outcomes.append(run_stage(name, str(Path(scratch).absolute())))
        report.add(f"stage {name}", outcome=outcomes[-1], seconds=time.monotonic() - started)
    print(f"The report is in {arguments.report}.")
    sys.exit(any(outcome != "passed" for outcome in outcomes))


if __name__ == "__main__":
    Path("build").mkdir(exist_ok=True)
    main()
