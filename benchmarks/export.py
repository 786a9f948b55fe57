"""llama.cpp's perplexity on exported models and adapters, beside ours on what was exported."""

import argparse
import json
import math
import tempfile
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

import outsize
from benchmarks import setting
from benchmarks.llama_cpp import LlamaCpp

DENSE = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"
WINDOW, TARGET = 256, 0.01
FIRST = WINDOW // 2 + 1  # The first token of a window that llama.cpp scores.


def problems(path: Path, count: int) -> list[str]:
    with path.open() as file:
        rows = map(json.loads, islice(file, count))
        return [f"Question: {row['question']}\nAnswer: {row['answer']}\n\n" for row in rows]


def our_perplexity(model: Path | str, windows: Tensor) -> float:
    prompts = [{"prompt_token_ids": tokens} for tokens in windows.tolist()]
    params = outsize.SamplingParams(max_tokens=0, prompt_logprobs=0)
    with outsize.LLM(model, max_model_len=2 * WINDOW, speculation="off") as llm:
        scored = [
            row[token].logprob
            for result in llm.generate(prompts, params)
            for row, token in zip(
                result.prompt_logprobs[FIRST:], result.prompt_token_ids[FIRST:], strict=True
            )
        ]
    return math.exp(-sum(scored) / len(scored))


class Comparison:
    """Trains on some of GSM8K's problems, and scores others. Its files go into `folder`."""

    def __init__(self, arguments: argparse.Namespace, folder: Path) -> None:
        self._llama, self._arguments, self.folder = LlamaCpp(arguments.work), arguments, folder
        held_out = 4 * arguments.windows
        texts = problems(arguments.gsm8k, held_out + 2 * arguments.steps)
        self._rows, self._text = [{"text": text} for text in texts[held_out:]], folder / "text.txt"
        self._text.write_text("".join(texts[:held_out]))
        self._windows = torch.empty(0)

    def train(self, model: Path | str, name: str, **options: object) -> Path:
        steps = {"max_steps": self._arguments.steps, "batch_size": 2}
        return outsize.train(model, self._rows, self.folder / name, **steps, **options)

    def export(self, model: Path | str, name: str, **options: object) -> Path:
        return outsize.export(model, self.folder / f"{name}.gguf", **options)

    def theirs(self, gguf: Path, *options: object) -> float:
        windows = self._arguments.windows
        self._windows, rows = self._llama.logprobs(
            gguf, self._text, windows, WINDOW, "--no-warmup", "--no-repack", *options
        )
        return float(rows.gather(-1, self._windows[:, FIRST:, None]).mean().neg().exp())

    def report(self, model: Path | str, results: Sequence[tuple[str, float]]) -> None:
        """Our perplexity is on the tokens that llama.cpp last scored."""
        ours = our_perplexity(model, self._windows)
        for title, theirs in results:
            error = theirs / ours - 1
            print(
                f"  {title}: {theirs:.4f} in llama.cpp against our {ours:.4f}, {error:+.2%}; "
                f"target within {TARGET:.0%}: {setting.verdict(abs(error) <= TARGET)}",
                flush=True,
            )

    def adapter(self, adapter: Path, base: Path) -> None:
        print(f"  Without the adapter: {self.theirs(base):.4f} in llama.cpp", flush=True)
        lora = self.theirs(base, "--lora", self.export(adapter, f"{adapter.name}-lora"))
        merged = self.theirs(self.export(adapter, f"{adapter.name}-merged", merge=True))
        self.report(adapter, [("As a LoRA", lora), ("Merged", merged)])


def tuned(comparison: Comparison) -> None:
    print(f"{DENSE}, tuned in full", flush=True)
    run = comparison.train(DENSE, "full", lr=1e-4)
    files = {kind: comparison.export(run, kind, type=kind) for kind in ("F16", "Q8_0")}
    comparison.report(run, [(kind, comparison.theirs(path)) for kind, path in files.items()])


def adapted(comparison: Comparison) -> None:
    print(f"{DENSE}, with an adapter", flush=True)
    adapter = comparison.train(DENSE, "adapter", lora_rank=8, lr=2e-3)
    comparison.adapter(adapter, comparison.export(DENSE, "base"))


def main() -> None:
    parser = setting.parser(__doc__, with_model=False)
    parser.add_argument("--gsm8k", type=Path, required=True, help="its problems, as JSONL")
    parser.add_argument("--only", choices=("tuned", "adapter", "experts"))
    parser.add_argument("--steps", type=int, default=6, help="of two problems each")
    parser.add_argument("--windows", type=int, default=6, help=f"of {WINDOW} tokens each")
    arguments = parser.parse_args()
    setting.print_machine()
    arguments.work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=arguments.work) as folder:
        comparison = Comparison(arguments, Path(folder))
        if arguments.only in (None, "tuned"):
            tuned(comparison)
        if arguments.only in (None, "adapter"):
            adapted(comparison)
        if arguments.only in (None, "experts"):
            base = LlamaCpp(arguments.work).gguf(MIXTURE, "Q4_K_M")
            print(f"{base.name}, with an adapter on its experts", flush=True)
            options = {"lora_rank": 4, "lora_targets": "experts", "lr": 2e-3}
            comparison.adapter(comparison.train(base, "experts", **options), base)


if __name__ == "__main__":
    main()
