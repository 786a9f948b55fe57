"""Time and memory at ten times the rows, requests, layers and cached prompts."""

import json
import random
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import outsize
from benchmarks import setting
from benchmarks.resident import SMALL

GREEDY = outsize.SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
Work = Callable[[], object]


def make_model(folder: Path, layers: int) -> None:
    """So narrow that arithmetic hides nothing."""
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = AutoConfig.for_model("llama", vocab_size=49152, num_hidden_layers=layers, **shape)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(SMALL).save_pretrained(folder)


def generate(folder: Path, count: int, tokens: int, prompt_cache: bool = False) -> None:
    prompts = [{"prompt_token_ids": random.choices(range(999), k=tokens)} for _ in range(count)]
    with outsize.LLM(folder / "model", cache_dir=folder, prompt_cache=prompt_cache) as llm:
        llm.generate(prompts, GREEDY, use_tqdm=False)


def rows(folder: Path, scale: int) -> Work:
    with (path := folder / "rows.jsonl").open("w") as file:
        for number in range(5_000 * scale):
            print(
                json.dumps({"prompt": f"Count to {number}.", "completion": "No. " * 20}), file=file
            )
    return lambda: outsize.train(
        folder / "model", path, folder / "out", max_steps=1, cache_dir=folder
    )


def requests(folder: Path, scale: int) -> Work:
    return lambda: generate(folder, 1_000 * scale, 24)


def layers(folder: Path, scale: int) -> Work:
    return lambda: generate(folder, 16, 24)


def cached_pages(folder: Path, scale: int) -> Work:
    """Writes them, and then starts again with them on disk."""
    return lambda: [generate(folder, count, 320, True) for count in (100 * scale, 1)]


def measure(case: Callable[[Path, int], Work], folder: Path, scale: int) -> tuple[float, float]:
    work = case(folder, scale)
    _ = outsize.LLM, outsize.train
    before, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    work()
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return time.perf_counter() - started, grown / 1024


def main() -> None:
    arguments = setting.parser(__doc__, with_model=False).parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    setting.print_machine()
    for case in rows, requests, layers, cached_pages:
        found = []
        for scale in 1, 10:
            with (
                tempfile.TemporaryDirectory(dir=arguments.work) as folder,
                ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
            ):
                count = 40 * scale if case is layers else 2
                pool.submit(make_model, Path(folder, "model"), count).result()
                found.append(pool.submit(measure, case, Path(folder), scale).result())
        (seconds, size), (more_seconds, more_size) = found
        print(
            f"{case.__name__}: {seconds:.1f} s to {more_seconds:.1f} s, and {size:.0f} MiB to "
            f"{more_size:.0f} MiB. Target at most 10x: "
            f"{setting.verdict(more_seconds <= 10 * seconds and more_size <= 10 * size)}",
            flush=True,
        )


if __name__ == "__main__":
    main()
