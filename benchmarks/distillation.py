"""The losses of 20 steps of distillation, against those of TRL's GKDTrainer on the same rows.

The rows are GSM8K's shortest. Unless a --teacher is named, it is the student with noise added.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import setting, tuning_runs

LR, NOISE = 2e-5, 0.1


def shortest_rows(gsm8k: Path, count: int) -> list[dict[str, str]]:
    rows = map(json.loads, gsm8k.read_text().splitlines())
    return sorted(rows, key=lambda row: len(row["question"] + row["answer"]))[:count]


def write_teacher(student: str, folder: Path) -> None:
    """Each matrix gets noise of a tenth of its own spread."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(student, dtype=torch.bfloat16)
    with torch.no_grad():
        for matrix in (each for each in model.parameters() if each.ndim == 2):
            matrix += NOISE * matrix.std() * torch.randn(matrix.shape)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(student).save_pretrained(folder)


def trl_losses(arguments: argparse.Namespace, rows: list[dict[str, str]], out: Path) -> list[float]:
    """With no sampling, so that it trains on the rows as they are."""
    import torch
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)

    def tokenized(row: dict[str, str]) -> dict[str, object]:
        """Without the line break after the reply, which TRL would train and Outsize does not."""
        turns = [{"role": "user", "content": row["question"]}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
        turns.append({"role": "assistant", "content": row["answer"]})
        ids = tokenizer.apply_chat_template(turns, return_dict=False)[:-1]
        mask = [int(place >= len(prompt)) for place in range(len(ids))]
        return {"messages": turns, "input_ids": ids, "completion_mask": mask}

    config = GKDConfig(
        str(out),
        lmbda=0.0,
        beta=arguments.beta,
        learning_rate=LR,
        max_steps=arguments.steps,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=arguments.batch_size,
        train_sampling_strategy="sequential",
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    student, teacher = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        for name in (arguments.model, arguments.teacher)
    )
    data = Dataset.from_list([tokenized(row) for row in rows])
    trainer = GKDTrainer(student, teacher, config, train_dataset=data, processing_class=tokenizer)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def our_losses(arguments: argparse.Namespace, data: Path, out: Path) -> list[float]:
    options = ["--method", "distill", "--teacher", arguments.teacher, "--beta", arguments.beta]
    options += ["--batch-size", arguments.batch_size, "--max-steps", arguments.steps, "--lr", LR]
    options += ["--kv-cache", arguments.kv_cache, "--save-steps", 0]
    command = tuning_runs.command(arguments.model, data, out, *options)
    subprocess.run(command, check=True, stdout=sys.stderr)
    return [step["loss"] for step in tuning_runs.read_steps(out)]


def main() -> None:
    parser = tuning_runs.parser(__doc__)
    parser.set_defaults(model=tuning_runs.SMALL_MODEL)
    parser.add_argument("--teacher")
    parser.add_argument("--beta", type=float, default=0.5)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--kv-cache", default="f32", help="TRL's keys and values are in f32")
    arguments = parser.parse_args()
    rows = shortest_rows(arguments.gsm8k, arguments.steps * arguments.batch_size)
    arguments.work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=arguments.work) as name:
        folder = Path(name)
        (data := folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        if not arguments.teacher:
            arguments.teacher = str(folder / "teacher")
            write_teacher(arguments.model, folder / "teacher")
        ours = our_losses(arguments, data, folder / "ours")
        theirs = trl_losses(arguments, rows, folder / "theirs")
    gap = max(abs(a / b - 1) for a, b in zip(ours, theirs, strict=True))
    print(f"The loss goes from {ours[0]:.4f} to {ours[-1]:.4f}.")
    print(f"Its largest relative gap is {gap:.1e}. Target 0.1%: {setting.verdict(gap < 1e-3)}")


if __name__ == "__main__":
    main()
