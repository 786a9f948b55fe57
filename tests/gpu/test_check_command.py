import subprocess
import sys
from pathlib import Path


def test_the_gpu_check_starts_outside_pytest():
    """There the tests' helpers are not on the path."""
    command = sys.executable, "-m", "benchmarks.gpu", "--help"
    assert b"--simulate" in subprocess.check_output(command, cwd=Path(__file__).parents[2])
