"""Runs Python in a process in which Triton compiles, which it decides on import."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def python(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    paths = os.environ.get("PYTHONPATH"), str(ROOT / "tests")
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    command = sys.executable, *arguments
    return subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False
    )
