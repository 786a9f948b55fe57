"""What `adamw8bit` and `galore` write to the drive, and their held-out loss, against AdamW's."""

import argparse
import hashlib
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple
from unittest import mock

import outsize
from benchmarks import setting, tuning_runs
from outsize.memory.swapper import MOST_HELD
from outsize.planning.training import Search
from outsize.planning.training_plan import TrainingPlan
from outsize.system.sizes import format_size
from outsize.training.trainer import Trainer

MOST_WRITTEN = 0.65
MOST_LOSS = {"adamw8bit": 1.02, "galore": 1.05}
OPTIMISERS = "adamw", *MOST_LOSS
SHORT_STEPS = 4


class Run(NamedTuple):
    steps: list[dict[str, Any]]
    digest: str  # Of the trained weights.


def train(arguments: argparse.Namespace, rows: list[Any], **options: Any) -> Run:
    arguments.work.mkdir(parents=True, exist_ok=True)
    options = {"threads": arguments.threads, "batch_size": arguments.batch_size} | options
    columns, digest = "user=question,assistant=answer", hashlib.sha256()
    with tempfile.TemporaryDirectory(dir=arguments.work) as out:
        outsize.train(arguments.model, rows, out, columns=columns, save_steps=0, **options)
        for path in sorted(Path(out).glob("*.safetensors")):
            digest.update(path.read_bytes())
        steps = [step for step in tuning_runs.read_steps(Path(out)) if step["step"]]
        return Run(steps, digest.hexdigest())


@contextmanager
def all_on_the_drive() -> Iterator[None]:
    """No budget gives this plan: all activations in memory, and no matrix's weights, gradient or
    moments. A step is one pass, and waits for its writes so that they count as its own."""

    def ample(search: Search) -> TrainingPlan | None:
        needs = search._needs
        policy = replace(search._policy(needs.step.largest, needs.blocks), head_sixteenths=16)
        search._ring = MOST_HELD * search._least_ring
        search._capacity = needs.measure(policy).memory + search._required + search._ring
        plan = search.place(policy)
        vectors = [each for group in needs.groups if group.required for each in group.partitions]
        return plan and replace(plan, resident=vectors)

    def step(trainer: Trainer, *given: Any) -> Any:
        result = real_step(trainer, *given)
        trainer.memory.ram.wait()
        return result

    real_step = Trainer.step
    with mock.patch.object(Search, "ample", ample), mock.patch.object(Trainer, "step", step):
        yield


def compare_writes(arguments: argparse.Namespace, rows: list[Any]) -> None:
    """The first step has no update to write. The second writes GaLore's projectors."""
    written = {}
    for name in OPTIMISERS:
        with all_on_the_drive():
            run = train(arguments, rows, optimizer=name, max_steps=SHORT_STEPS)
        written[name] = fmean(step["bytes_written"] for step in run.steps[1:])
        print(f"{name} writes {format_size(written[name])} a step.", flush=True)
        if name in MOST_LOSS:
            share = written[name] / written["adamw"]
            verdict = setting.verdict(share <= MOST_WRITTEN)
            print(f"  That is {share:.1%} of AdamW's. Target {MOST_WRITTEN:.0%}: {verdict}")
            threads = 2 if arguments.threads == 1 else 1
            other = train(arguments, rows, optimizer=name, max_steps=SHORT_STEPS, threads=threads)
            same = setting.verdict(other.digest == run.digest)
            print(f"  The same bits in memory, with --threads {threads}: {same}", flush=True)


def compare_losses(arguments: argparse.Namespace, rows: list[Any], held_out: list[Any]) -> None:
    def loss(**options: Any) -> float:
        return float(train(arguments, rows, eval_data=held_out, **options).steps[-1]["eval_loss"])

    start, losses = loss(max_steps=1, lr=0), {}
    print(f"Held-out loss at step 0: {start:.4f}", flush=True)
    for name in OPTIMISERS:
        losses[name] = end = loss(optimizer=name, max_steps=arguments.steps, lr=arguments.lr)
        print(f"{name} after {arguments.steps} steps: {end:.4f}", flush=True)
        if most := MOST_LOSS.get(name):
            ratio, gain = end / losses["adamw"], (start - end) / (start - losses["adamw"])
            print(
                f"  That is {ratio - 1:+.2%} on AdamW's, and {gain:.1%} of its gain. "
                f"Target {most - 1:+.0%}: {setting.verdict(ratio <= most)}",
                flush=True,
            )


def main() -> None:
    parser = tuning_runs.parser(__doc__)
    parser.set_defaults(model=tuning_runs.SMALL_MODEL)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--held-out", type=int, default=40, help="rows, from the file's end")
    parser.add_argument("--lr", type=float)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--only", choices=["writes", "losses"])
    arguments = parser.parse_args()
    setting.print_machine()
    rows = [json.loads(line) for line in arguments.gsm8k.read_text().splitlines()]
    rows, held_out = rows[: -arguments.held_out], rows[-arguments.held_out :]
    if arguments.only != "losses":
        compare_writes(arguments, rows)
    if arguments.only != "writes":
        compare_losses(arguments, rows, held_out)


if __name__ == "__main__":
    main()
