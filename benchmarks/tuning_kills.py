"""Kills a run with its state on the drive at random moments, and resumes it with other budgets and
threads. It must end in the bits of an unbroken run that had no budget."""

import hashlib
import json
import random
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks import setting, tuning_runs

KILLS = 20


def main() -> None:
    parser = tuning_runs.parser(__doc__)
    parser.set_defaults(model=tuning_runs.SMALL_MODEL)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--longest-life", type=float, default=15, help="seconds after the plan")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)

    def command(out: Path, *options: object) -> list[str]:
        steps = "--max-steps", arguments.steps, "--batch-size", 2
        return tuning_runs.command(arguments.model, arguments.gsm8k, out, *steps, *options)

    def varied(out: Path) -> list[str]:
        ram, threads = rng.choice(["640MiB", "800MiB", "1GiB", "1.25GiB"]), rng.choice([1, 2, 3])
        return command(out, "--save-steps", 1, "--ram", ram, "--threads", threads)

    with tempfile.TemporaryDirectory(dir=arguments.work) as scratch:
        whole, broken = Path(scratch, "whole"), Path(scratch, "broken")
        subprocess.run(command(whole), check=True, capture_output=True)
        saved = []
        for _ in range(KILLS):
            with subprocess.Popen(varied(broken), stderr=subprocess.PIPE, text=True) as process:
                assert process.stderr
                next(line for line in process.stderr if line.startswith("Disk"))
                time.sleep(rng.uniform(0, arguments.longest_life))
                assert process.poll() is None, "it ended by itself: raise --steps"
                process.kill()
            record = broken / "state/checkpoint.json"
            saved.append(json.loads(record.read_text())["run"]["step"] if record.exists() else 0)
        subprocess.run(varied(broken), check=True, capture_output=True)
        print(f"The checkpoint's step after each of {KILLS} kills: {saved}")
        assert len(set(saved)) > 4, "too few lives reached a checkpoint: raise --longest-life"
        print(f"The same weights and losses: {setting.verdict(_result(whole) == _result(broken))}")


def _result(out: Path) -> object:
    with (out / "model.safetensors").open("rb") as file:
        weights = hashlib.file_digest(file, "sha256").digest()
    return weights, [(s["step"], s["loss"], s["grad_norm"]) for s in tuning_runs.read_steps(out)]


if __name__ == "__main__":
    main()
