"""The peer for training methods: TRL's own trainers, on rows of text in their order. It prints a
line of JSON for each step."""

import argparse
import json
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl.experimental import orpo


class Steps(TrainerCallback):
    """Each step's loss and time."""

    def __init__(self) -> None:
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(time.perf_counter() - self._started)

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            self.losses.append(logs["loss"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("rows", type=Path)
    parser.add_argument("--method", choices=["sft", "dpo", "kto", "orpo"], required=True)
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--accumulation", type=int, default=1, help="passes in a step")
    parser.add_argument("--precision", choices=["fp32", "autocast", "bf16"], default="fp32")
    parser.add_argument("--precompute", action="store_true", help="the reference, for dpo")
    parser.add_argument("--checkpointing", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as out, redirect_stdout(sys.stderr):
        steps = train(arguments, out)
    for loss, seconds in zip(steps.losses, steps.seconds, strict=True):
        print(json.dumps({"loss": loss, "seconds": seconds}))


def train(arguments: argparse.Namespace, out: str) -> Steps:
    """For one epoch. A step's time includes that of precomputing the reference for its rows."""
    rows = [json.loads(line) for line in arguments.rows.read_text().splitlines()]
    dtype = torch.bfloat16 if arguments.precision == "bf16" else torch.float32
    module, name = orpo if arguments.method == "orpo" else trl, arguments.method.upper()
    precomputing: list[float] = []

    class Trainer(getattr(module, f"{name}Trainer")):  # type: ignore[misc]
        def compute_ref_log_probs(self, *given: Any) -> Any:
            started, result = time.perf_counter(), super().compute_ref_log_probs(*given)
            precomputing.append(time.perf_counter() - started)
            return result

    own: dict[str, Any] = {"precompute_ref_log_probs": True} if arguments.precompute else {}
    if arguments.method != "orpo":
        own["pad_to_multiple_of"] = None  # Its default of 128 is for GPUs.
    config = getattr(module, f"{name}Config")(
        out,
        per_device_train_batch_size=arguments.batch_size // arguments.accumulation,
        gradient_accumulation_steps=arguments.accumulation,
        num_train_epochs=1,
        learning_rate=arguments.lr,
        bf16=arguments.precision == "autocast",
        gradient_checkpointing=arguments.checkpointing,
        optim="adamw_torch_fused",
        train_sampling_strategy="sequential",
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **own,
    )
    if arguments.method == "kto":  # It shuffles its rows once, so they are given unshuffled.
        order = Dataset.from_dict({"place": range(len(rows))}).shuffle(config.seed)["place"]
        by_place = dict(zip(order, rows, strict=True))
        rows = [by_place[place] for place in range(len(rows))]
    Trainer(
        model=AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype),
        args=config,
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(arguments.model),
        callbacks=[steps := Steps()],
    ).train()
    for place, seconds in enumerate(precomputing):
        steps.seconds[place // arguments.accumulation] += seconds
    return steps


if __name__ == "__main__":
    main()
