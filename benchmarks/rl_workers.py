"""`rl --workers 4` on a real Ray with SIMULATED accelerators, on a job whose completions lengthen:
workers that move, against every fixed split."""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import setting, simulated_device
from outsize.reinforcement.episodes import Episode
from outsize.reinforcement.sampling import BatchSampler

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import on_ray

WORKERS, STEPS, LONGEST = 4, 8, 64


def lengthening() -> None:
    """A group's length is drawn from its seed, around one that grows with each step."""
    simulated_device.TRAINING.install()
    stream = BatchSampler.stream

    def with_lengths(sampler: BatchSampler, step: int, *arguments: Any) -> Any:
        def begin(places: Any, prompts: Any, params: Any, _: Any) -> dict[int, list[Episode]]:
            drawn = [random.Random(each.seed).lognormvariate(0, 0.5) for each in params]
            lengths = [min(LONGEST, round(each * (4 + 3 * step)) + 1) for each in drawn]
            return {
                n: [Episode(prompts[n].tokens, lengths[n]) for _ in range(params[n].n)]
                for n in places
            }

        sampler._begin = begin
        return stream(sampler, step, *arguments)

    BatchSampler.stream = with_lengths


def reward(completion_ids: list[list[int]]) -> list[int]:
    return [sum(ids) % 11 for ids in completion_ids]


def main() -> None:
    setting.parser(__doc__, with_model=False).parse_args()
    setting.print_machine()
    os.environ.update(on_ray.environment())
    seconds, results = {}, set()
    with tempfile.TemporaryDirectory() as scratch, on_ray.cluster(WORKERS, gpus=1) as address:
        model = simulated_device.TRAINING.save_model(Path(scratch) / "model")
        (data := model.parent / "rows.jsonl").write_text(
            "".join(f'{{"prompt": "Row {n}"}}\n' for n in range(99))
        )
        command = [
            *on_ray.command()[:-1],
            "benchmarks.rl_workers:lengthening",
            "rl",
            model,
            "--data",
            data,
        ]
        command += [
            "--reward=benchmarks.rl_workers:reward",
            f"--workers={WORKERS}",
            "--ray-address",
            address,
        ]
        command += [
            "--device=cuda",
            "--threads=1",
            "--ram=2GiB",
            "--lora-rank=4",
            "--num-generations=4",
        ]
        command += ["--batch-size=12", f"--max-steps={STEPS}", f"--max-completion-length={LONGEST}"]
        for samplers in 0, *range(1, WORKERS):
            out = model.parent / f"run-{samplers}"
            subprocess.run(
                [*command, "--out", out, *[f"--samplers={samplers}"] * bool(samplers)], check=True
            )
            steps = list(map(json.loads, (out / "metrics.jsonl").read_text().splitlines()))
            seconds[samplers] = sum(
                step["seconds"] for step in steps[1:]
            )  # The first has the start.
            results.add(
                (
                    (out / "adapter_model.safetensors").read_bytes(),
                    max(x["logprob_gap"] for x in steps),
                )
            )
            print(
                f"  Samplers {[step['samplers'] for step in steps]}: {seconds[samplers]:.1f} s",
                flush=True,
            )
    ratio = seconds.pop(0) / min(seconds.values())
    print(f"Moving takes {ratio:.2f} of the best fixed split's time: {setting.verdict(ratio <= 1)}")
    print(f"The same bits, with no gap: {setting.verdict([gap for _, gap in results] == [0])}")


if __name__ == "__main__":
    main()
