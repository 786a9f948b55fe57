"""A step of GRPO under --ram 3GiB against TRL: 2 prompts x 8 completions x 64 tokens.

Each side runs as its own process. TRL is tried with each of several settings, and the best counts.
"""

import argparse
import itertools
import json
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

from benchmarks import setting, tuning_runs
from outsize.system.sizes import format_size

PROMPTS, GROUP, LENGTH = 2, 8, 64


def spread(completions: Sequence[Any], **_: Any) -> list[float]:
    """It differs within every group, and no completion has the mean."""
    return [float(place % GROUP) for place in range(len(completions))]


def prompts(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    with arguments.gsm8k.open() as lines:
        rows = map(json.loads, itertools.islice(lines, PROMPTS * arguments.steps))
        return [{"prompt": [{"role": "user", "content": row["question"]}]} for row in rows]


def run_ours(arguments: argparse.Namespace, out: str) -> list[float]:
    import outsize
    from outsize.engine import writer

    with mock.patch.object(writer, "end_tokens", return_value=()):
        outsize.rl(
            tuning_runs.SMALL_MODEL, prompts(arguments), spread, out, ram="3GiB", shuffle=False,
            batch_size=PROMPTS, num_generations=GROUP, max_completion_length=LENGTH, save_steps=0,
        )  # fmt: skip
    steps = tuning_runs.read_steps(Path(out))
    assert {(s["trained_tokens"], s["logprob_gap"]) for s in steps} == {
        (PROMPTS * GROUP * LENGTH, 0)
    }
    return [step["seconds"] for step in steps]


def run_trl(arguments: argparse.Namespace, out: str) -> list[float]:
    """In fp32 with fused AdamW and no recomputation, which are its fastest on a CPU."""
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    ends: list[float] = []

    class Clock(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

        on_step_end = on_train_begin

    config = GRPOConfig(
        out, use_cpu=True, bf16=False, gradient_checkpointing=False, optim="adamw_torch_fused",
        per_device_train_batch_size=arguments.rows, num_generations=GROUP,
        gradient_accumulation_steps=PROMPTS * GROUP // arguments.rows, max_steps=arguments.steps,
        max_completion_length=LENGTH, generation_kwargs={"min_new_tokens": LENGTH},
        shuffle_dataset=False, model_init_kwargs={"dtype": "float32"}, save_strategy="no",
        logging_strategy="no", report_to="none", disable_tqdm=True,
    )  # fmt: skip
    data = Dataset.from_list(prompts(arguments))
    GRPOTrainer(tuning_runs.SMALL_MODEL, spread, config, data, callbacks=[Clock()]).train()
    return [end - start for start, end in itertools.pairwise(ends)]


def measure(arguments: argparse.Namespace, side: str, rows: int = 0) -> float:
    """Without the first two steps, by when each side has touched all its memory."""
    words = ["--gsm8k", arguments.gsm8k, "--work", arguments.work, "--steps", arguments.steps]
    command = [sys.executable, "-m", "benchmarks.rl", *words, "--side", side, "--rows", rows]
    allocator = tuning_runs.PEER_ALLOCATOR if side == "trl" else {}
    lines, _, peak = tuning_runs.watch(list(map(str, command)), **allocator)
    steps = json.loads(lines.splitlines()[-1])[2:]
    name = f"TRL, {rows} rows a pass" if rows else "Outsize"
    print(f"  {name}: {sum(steps) / len(steps):.2f} s, {format_size(peak)}", flush=True)
    return float(sum(steps) / len(steps))


def main() -> None:
    parser = tuning_runs.parser(__doc__)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--tried", type=int, nargs="+", default=[2, 4, 8, 16], help="TRL's rows a pass"
    )
    parser.add_argument("--side", choices=["ours", "trl"], help=argparse.SUPPRESS)
    parser.add_argument("--rows", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    if arguments.side:
        with tempfile.TemporaryDirectory(dir=arguments.work) as out:
            print(json.dumps((run_trl if arguments.side == "trl" else run_ours)(arguments, out)))
        return
    setting.print_machine()
    tried, ratios = arguments.tried, []
    for _ in range(arguments.rounds):
        peer, best = min((measure(arguments, "trl", rows), rows) for rows in tried)
        ratios.append(peer / measure(arguments, "ours"))
        tried = [best]
    ratio, rounds = median(ratios), ", ".join(f"{each:.2f}" for each in ratios)
    print(f"{ratio:.2f} times TRL's speed ({rounds}). Target 3: {setting.verdict(ratio >= 3)}")


if __name__ == "__main__":
    main()
