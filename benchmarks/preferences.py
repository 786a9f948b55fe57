"""Each method's losses against TRL's for 20 steps, and a DPO step's speed against TRL's best.

A pair is a GSM8K question with its answer, and with the next question's answer as the rejected
reply. Every weight is trained. Outsize is given chats. TRL is given their text up to each reply's
end token, since from chats it would also train the line break after that.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from benchmarks import setting, tuning_runs
from benchmarks.tuning_runs import Run

Row = dict[str, Any]
METHODS = "sft", "dpo", "kto", "orpo"
PARITY_BATCH, PARITY_LR, GAP = 2, 5e-6, 1e-3
SPEEDUP = 1.8
# TRL's settings for speed. `--accumulation` of the batch's size pads only within a pair. Its
# `padding_free` is switched off in this release, and checkpointing only adds arithmetic.
CONTENDERS: dict[str, list[dict[str, Any]]] = {
    "fp32": [{"pairs": 1}, {"pairs": 1, "precompute": True}, {"pairs": 2}],
    "bf16": [
        {"pairs": 1, "precision": "autocast"},
        {"pairs": 1, "precision": "bf16"},
        {"pairs": 2, "precision": "bf16", "precompute": True},
    ],
}


def main() -> None:
    parser = tuning_runs.parser(__doc__)
    parser.set_defaults(model=tuning_runs.SMALL_MODEL)
    parser.add_argument("--only", choices=["parity", "speed", *METHODS])
    parser.add_argument("--parity-steps", type=int, default=20)
    parser.add_argument("--kv-cache", default="f32", help="for parity; TRL's is f32")
    parser.add_argument("--speed-steps", type=int, default=2, help="after one that is not timed")
    parser.add_argument("--batch-size", type=int, default=4, help="pairs in a timed step")
    arguments = parser.parse_args()
    setting.print_machine()
    problems = [json.loads(line) for line in arguments.gsm8k.read_text().splitlines()]
    arguments.work.mkdir(parents=True, exist_ok=True)
    for method in METHODS:
        if arguments.only in (None, "parity", method):
            parity(method, problems, arguments)
    if arguments.only in (None, "speed"):
        speed(problems, arguments)


def parity(method: str, problems: Sequence[Row], arguments: argparse.Namespace) -> None:
    """On the shortest questions, and the last two lines of their answers."""
    ends = [each | {"answer": "\n".join(each["answer"].splitlines()[-2:])} for each in problems]
    short = sorted(ends, key=lambda each: len(each["question"] + each["answer"]))
    rows = pairs(short[: PARITY_BATCH * arguments.parity_steps + 1], system="Solve it.")
    if method in ("sft", "kto"):
        good = [method == "sft" or place % 3 > 0 for place in range(len(rows))]
        rows = [unpaired(row, is_good) for row, is_good in zip(rows, good, strict=True)]
    options = "--method", method, "--batch-size", PARITY_BATCH, "--lr", PARITY_LR
    theirs = [step["loss"] for step in peer(rows, arguments, *options).steps]
    found = ours(rows, arguments, *options, "--kv-cache", arguments.kv_cache).steps
    gap = max(abs(step["loss"] / loss - 1) for step, loss in zip(found, theirs, strict=True))
    print(
        f"{method}: TRL's loss lies between {min(theirs):.4f} and {max(theirs):.4f}, and the "
        f"largest relative gap is {gap:.1e}. Target {GAP:.1%}: {setting.verdict(gap < GAP)}",
        flush=True,
    )


def speed(problems: Sequence[Row], arguments: argparse.Namespace) -> None:
    """In a first epoch, so both sides pay for the reference."""
    size, steps = arguments.batch_size, arguments.speed_steps
    rows = pairs(problems[: size * (steps + 1) + 1])
    options = "--method", "dpo", "--batch-size", size, "--lr", 1e-6
    run = ours(rows, arguments, *options)
    own, tokens, labels = (run.total(x) / steps for x in ("seconds", "tokens", "trained_tokens"))
    print(
        f"DPO, {size} pairs a step, with {(tokens - labels) / size:.0f} tokens in a prompt and "
        f"{labels / size / 2:.0f} in a reply\n  Outsize, fp32: {own:.2f} s a step",
        flush=True,
    )
    for precision, contenders in CONTENDERS.items():
        times = []
        for each in contenders:
            flags = ["--accumulation", max(1, size // each["pairs"])]
            flags += ["--precision", each.get("precision", "fp32")]
            flags += ["--precompute"] * each.get("precompute", False)
            times.append(peer(rows, arguments, *options, *flags).total("seconds") / steps)
            print(f"  TRL {' '.join(map(str, flags))}: {times[-1]:.2f} s a step", flush=True)
        ratio = min(times) / own
        print(
            f"{ratio:.2f} times as fast as TRL's best in {precision}. "
            f"Target {SPEEDUP}: {setting.verdict(ratio >= SPEEDUP)}"
        )


def pairs(problems: Sequence[Row], system: str | None = None) -> list[Row]:
    opening = [{"role": "system", "content": system}] if system else []
    return [
        {
            "prompt": [*opening, {"role": "user", "content": own["question"]}],
            "chosen": [{"role": "assistant", "content": own["answer"]}],
            "rejected": [{"role": "assistant", "content": other["answer"]}],
        }
        for own, other in pairwise(problems)
    ]


def unpaired(pair: Row, is_good: bool) -> Row:
    reply = pair["chosen" if is_good else "rejected"]
    return {"prompt": pair["prompt"], "completion": reply, "label": is_good}


def ours(rows: Sequence[Row], arguments: argparse.Namespace, *options: object) -> Run:
    with tempfile.TemporaryDirectory(dir=arguments.work) as folder:
        data, out = written(rows, folder), Path(folder, "out")
        words = ["-m", "outsize", "train", arguments.model, "--data", data, "--out", out]
        words += ["--no-shuffle", "--save-steps", 0, *options]
        _, report, peak = tuning_runs.watch([sys.executable, *map(str, words)])
        return Run(tuning_runs.read_steps(out), peak, report)


def peer(rows: Sequence[Row], arguments: argparse.Namespace, *options: object) -> Run:
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)

    def as_text(row: Row) -> Row:
        prompt = tokenizer.apply_chat_template(
            row["prompt"], tokenize=False, add_generation_prompt=True
        )
        replies = row.keys() & {"chosen", "rejected", "completion"}
        return row | {"prompt": prompt} | {name: row[name][0]["content"] for name in replies}

    with tempfile.TemporaryDirectory(dir=arguments.work) as folder:
        data = written(list(map(as_text, rows)), folder)
        words = [sys.executable, "-m", "benchmarks.trl_peer", arguments.model, data, *options]
        lines, report, peak = tuning_runs.watch(list(map(str, words)), **tuning_runs.PEER_ALLOCATOR)
    return Run([json.loads(line) for line in lines.splitlines()], peak, report)


def written(rows: Sequence[Row], folder: str) -> Path:
    (path := Path(folder, "rows.jsonl")).write_text("".join(json.dumps(x) + "\n" for x in rows))
    return path


if __name__ == "__main__":
    main()
