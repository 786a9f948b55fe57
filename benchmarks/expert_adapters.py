"""Adapters on experts: a real mixture in Q4_K_M with half of its experts on the drive, PEFT on one
that was trained over the checkpoint, and a step of a large mixture beside its prefill."""

import argparse
import json
import random
import re
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import torch

from benchmarks import mixture_file, setting, tuning_runs
from benchmarks.llama_cpp import LlamaCpp
from outsize import LLM, SamplingParams
from outsize.engine.engine import Engine
from outsize.measuring import speed
from outsize.runtime.options import Options
from outsize.system.sizes import MIB, format_size, parse_size

MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"
ADAPTER = "--lora-rank", 4, "--lora-targets", "experts", "--save-steps", 0, "--no-shuffle"
PARTS = "drive", "peft", "large"


def watch(model: Path | str, out: Path, *options: object) -> tuple[str, str, int]:
    words = ["-m", "outsize", "train", model, "--out", out, *ADAPTER, *options]
    return tuning_runs.watch([sys.executable, *map(str, words)])


def train(model: Path | str, out: Path, *options: object) -> tuning_runs.Run:
    _, report, peak = watch(model, out, *options)
    lines = (out / "metrics.jsonl").read_text().splitlines()
    return tuning_runs.Run(list(map(json.loads, lines)), peak, report)


def first_rows(arguments: argparse.Namespace, folder: Path, steps: int) -> list[object]:
    """The options for so many steps on GSM8K."""
    rows = arguments.gsm8k.read_text().splitlines(keepends=True)
    (data := folder / "train.jsonl").write_text("".join(rows[: steps * arguments.batch_size]))
    columns = "--columns", "user=question,assistant=answer"
    return ["--data", data, *columns, "--batch-size", arguments.batch_size, "--lr", 1e-3]


def size_in(report: str, pattern: str) -> int:
    found = re.search(pattern.replace("SIZE", r"([\d.,]+ \w*B)"), report)
    return parse_size(found[1].replace(",", ""), "a size") if found else 0


def weights_on_disk(report: str) -> int:
    return size_in(report, "weights .*?SIZE on disk")


def budget_for_half(path: Path, out: Path, options: list[object]) -> int:
    """One that leaves half of the file on the drive. The head stays, and the rest is chosen evenly,
    so that is more than half of the experts."""
    half = path.stat().st_size // 2
    report = "".join(watch(path, out, *options, "--dry-run")[:2])
    ram = size_in(report, "Memory +up to SIZE")
    while (missing := half - weights_on_disk(report)) > 0:
        ram -= max(missing, 32 * MIB)
        report = "".join(watch(path, out, *options, "--dry-run", "--ram", f"{ram // MIB}MiB")[:2])
    return ram // MIB * MIB


def drive(arguments: argparse.Namespace, folder: Path) -> None:
    path = LlamaCpp(arguments.work).gguf(arguments.model, "Q4_K_M")
    last = arguments.gsm8k.read_text().splitlines(keepends=True)[-2 * arguments.batch_size :]
    (held_out := folder / "held-out.jsonl").write_text("".join(last))
    options = [*first_rows(arguments, folder, arguments.steps), "--eval-data", held_out]
    ram = budget_for_half(path, folder / "tight", options)
    tight = train(path, folder / "tight", *options, "--ram", f"{ram // MIB}MiB")
    ample = train(path, folder / "ample", *options)
    before, after = tight.steps[0]["eval_loss"], tight.steps[-1]["eval_loss"]
    results = [(folder / x / "adapter_model.safetensors").read_bytes() for x in ("tight", "ample")]
    losses = [[(x.get("loss"), x.get("eval_loss")) for x in run.steps] for run in (tight, ample)]
    on_disk, size = weights_on_disk(tight.report), path.stat().st_size
    print(
        f"{path.name}: {format_size(on_disk)} of {format_size(size)} on the drive, and a peak of "
        f"{format_size(tight.peak)} in {format_size(ram)}: "
        f"{setting.verdict(tight.peak < ram and 2 * on_disk >= size)}\n"
        f"  Held-out loss {before:.4f} to {after:.4f}: {setting.verdict(after < before)}\n"
        "  The same bits as with no budget: "
        f"{setting.verdict(results[0] == results[1] and losses[0] == losses[1])}\n"
        f"  {tight.tokens_per_second:.0f} tokens/s, and {ample.tokens_per_second:.0f} with none",
        flush=True,
    )


def peft(arguments: argparse.Namespace, folder: Path) -> None:
    from peft import PeftModel  # Only this part needs them.
    from transformers import AutoModelForCausalLM

    checkpoint, out = setting.checkpoint(arguments.model), folder / "peft"
    train(arguments.model, out, *first_rows(arguments, folder, 2))
    question = json.loads(arguments.gsm8k.read_text().splitlines()[-1])["question"]
    with LLM(out, kv_cache="f32") as llm:
        (result,) = llm.generate(question, SamplingParams(max_tokens=0, prompt_logprobs=20))
    rows = result.prompt_logprobs[1:]
    ours = torch.tensor([each.logprob for row in rows for each in row.values()])
    places = torch.tensor([(place, token) for place, row in enumerate(rows) for token in row]).T

    @torch.no_grad()
    def distance(model: torch.nn.Module) -> float:
        logprobs = model(torch.tensor([result.prompt_token_ids])).logits[0].log_softmax(-1)
        return float((logprobs[tuple(places)] - ours).abs().max())

    base = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    without, adapted = distance(base), distance(PeftModel.from_pretrained(base, out))
    print(
        f"PEFT's log-probabilities differ from ours by up to {adapted:.1e}, and by {without:.1e} "
        f"without the adapter: {setting.verdict(adapted < 1e-3 < without)}",
        flush=True,
    )


def large(arguments: argparse.Namespace, folder: Path) -> None:
    """One row, of which every token is trained. The second step also applies the first's update."""
    layers, tokens, ram = arguments.layers, arguments.tokens, arguments.ram
    path = mixture_file.write(arguments.work / f"mixture-{layers}.gguf", layers)
    with closing(Engine.open(str(path), Options.parse(speculation="off", ram=ram))) as engine:
        speed.prefill(engine, 64)
        prefill = speed.prefill(engine, tokens)
    rng, data = random.Random(0), folder / "tokens.jsonl"
    rows = ({"input_ids": rng.choices(range(100, 40_000), k=tokens)} for _ in range(2))
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = "--data", data, "--batch-size", 1, "--max-length", tokens, "--ram", ram
    run = train(path, folder / "large", *options)
    share, within = run.tokens_per_second / prefill, run.peak < parse_size(ram, "--ram")
    print(run.report, *run.steps, sep="\n")
    print(
        f"{layers} layers: a peak of {format_size(run.peak)} in {ram}: {setting.verdict(within)}\n"
        f"  A step takes {run.tokens_per_second:.1f} tokens/s and prefill {prefill:.1f}, "
        f"{share:.2f}x; target 0.2x: {setting.verdict(share >= 0.2)}"
    )


def main() -> None:
    parser = tuning_runs.parser(__doc__)
    parser.set_defaults(model=MIXTURE)
    parser.add_argument("--part", action="append", choices=PARTS, help="default: all")
    parser.add_argument("--steps", type=int, default=6, help="of the real mixture")
    parser.add_argument("--batch-size", type=int, default=4, help="likewise")
    parser.add_argument("--layers", type=int, default=40, help="of the large mixture")
    parser.add_argument("--tokens", type=int, default=4096, help="in its step")
    parser.add_argument("--ram", default="8GiB", help="its budget")
    arguments = parser.parse_args()
    setting.print_machine()
    arguments.work.mkdir(parents=True, exist_ok=True)
    for name in arguments.part or PARTS:
        with tempfile.TemporaryDirectory(dir=arguments.work) as folder:
            {"drive": drive, "peft": peft, "large": large}[name](arguments, Path(folder))


if __name__ == "__main__":
    main()
