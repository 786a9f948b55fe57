"""A prompt whose keys and values are larger than the budget, against the same with no budget."""

import argparse
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path
from statistics import median

from benchmarks import setting
from benchmarks.budget import watching
from outsize import SamplingParams
from outsize.engine.engine import Engine
from outsize.planning.probe import probe_drive
from outsize.runtime.loading import pack
from outsize.runtime.model_files import ModelFiles
from outsize.runtime.options import Options
from outsize.system.sizes import format_size, parse_size

QUESTION = "\n\nWhat is the text above about?"


def run(
    arguments: argparse.Namespace, ram: str | None, compression: str
) -> tuple[float, list[int], float]:
    """Gives the time of the prefill, and the reply."""
    options = Options.parse(
        ram=ram, weights=arguments.weights, speculation="off", compression=compression
    )
    weights = pack(ModelFiles(arguments.model, options)) / "weights.outsize"
    with watching(os.getpid()) as marks, closing(Engine.open(arguments.model, options)) as engine:
        text = arguments.text.read_text()[: 5 * arguments.tokens]
        prompt = [0] * (arguments.tokens + 1)
        while (excess := len(prompt) - arguments.tokens) > 0:
            text = text[:-excess]
            prompt = engine.template.prompt([{"role": "user", "content": text + QUESTION}]).tokens
        params = SamplingParams(temperature=0, max_tokens=32, ignore_eos=True)
        output, started = engine.submit(prompt, params).result.outputs[0], time.perf_counter()
        while not output.token_ids:
            engine.step()
        prefill, steps, store = time.perf_counter() - started, [], engine.runner.store
        peak, before = sum(marks.values()), probe_drive(weights, 0.3).bytes_per_second if ram else 0
        while engine.busy:
            absent = engine.runner.plan.weights - store.weights.pinned_bytes
            absent += store.spilled.used * engine.runner.plan.kv_page if store.spilled else 0
            started = time.perf_counter()
            engine.step()
            steps.append(time.perf_counter() - started)
    step = median(steps)
    print(f"--ram {ram} --compression {compression}")
    print(f"  {len(prompt)} tokens in {prefill:.1f} s, then {step:.3f} s a step")
    print(f"  {output.text!r}", flush=True)
    if ram:
        after = probe_drive(weights, 0.3).bytes_per_second
        floor, fits = absent / max(before, after), peak <= parse_size(ram, "--ram")
        print(f"Peak memory in prefill: {format_size(peak)}: {setting.verdict(fits)}")
        print(
            f"{absent / 1e9:.2f} GB are not in memory, and the drive gives {before / 1e9:.2f}, "
            f"then {after / 1e9:.2f} GB/s. A step takes {step / floor:.2f}x that floor. "
            f"Target at most 1.3x: {setting.verdict(step <= 1.3 * floor)}",
            flush=True,
        )
    return prefill, output.token_ids, output.cumulative_logprob


def main() -> None:
    parser = setting.parser(__doc__)
    parser.add_argument("--text", type=Path, required=True, help="WikiText-2's test split")
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--ram", default="1.25GiB")
    parser.add_argument("--weights")
    arguments = parser.parse_args()
    setting.print_machine()
    context = multiprocessing.get_context("spawn")  # Each has its own process, and so its budget.
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        settings = (arguments.ram, "off"), (None, "off"), (arguments.ram, "auto")
        plain, free, compressed = (pool.submit(run, arguments, *each).result() for each in settings)
    same = plain[1:] == free[1:] == compressed[1:]
    print(f"The same tokens and log-probabilities: {setting.verdict(same)}")
    ratios = plain[0] / free[0], compressed[0] / free[0]
    print(
        f"Prefill takes {ratios[0]:.2f}x, and compressed {ratios[1]:.2f}x. "
        f"Target at most 1.3x: {setting.verdict(max(ratios) <= 1.3)}"
    )


if __name__ == "__main__":
    main()
