"""RL with LoRA on a model that streams, under --ram 2GiB. A run that is killed twice, and resumed
with another budget, must end in the same bits."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import setting, tuning_runs
from outsize.system.sizes import GIB, format_size


def main() -> None:
    arguments = tuning_runs.parser(__doc__).parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    setting.print_machine()

    def command(out: Path, ram: str) -> list[str]:
        words = [sys.executable, "-m", "outsize", "rl", arguments.model, "--out", out, "--ram", ram]
        words += ["--data", arguments.gsm8k, "--columns", "user=question", "--lora-rank", 16]
        words += ["--reward", "benchmarks.rl:spread", "--batch-size", 1, "--max-steps", 3]
        return list(map(str, [*words, "--max-completion-length", 16, "--save-steps", 1]))

    with tempfile.TemporaryDirectory(dir=arguments.work) as scratch:
        whole, broken = Path(scratch, "whole"), Path(scratch, "broken")
        _, report, peak = tuning_runs.watch(command(whole, "2GiB"))
        print(report, *tuning_runs.read_steps(whole), sep="\n")
        print(f"Peak {format_size(peak)}: {setting.verdict(peak <= 2 * GIB)}", flush=True)
        record = broken / "state/checkpoint.json"
        for step, ram in (1, "2GiB"), (2, "1.5GiB"):
            with subprocess.Popen(command(broken, ram), stderr=subprocess.DEVNULL) as process:
                while not record.exists() or json.loads(record.read_text())["run"]["step"] < step:
                    assert process.poll() is None, "it ended by itself"
                    time.sleep(0.5)
                time.sleep(2)
                process.kill()
        tuning_runs.watch(command(broken, "2GiB"))
        names = "adapter_model.safetensors", "completions.jsonl"
        same = all((whole / name).read_bytes() == (broken / name).read_bytes() for name in names)
        gaps = {
            step["logprob_gap"] for out in (whole, broken) for step in tuning_runs.read_steps(out)
        }
        print(f"The same adapter and completions: {setting.verdict(same)}. logprob_gap: {gaps}")


if __name__ == "__main__":
    main()
