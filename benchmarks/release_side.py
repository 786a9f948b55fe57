"""One side of `benchmarks.release`. Any release can run it: it uses only the public interface.

It prints an empty line when it is ready. Then for each line of its input, it runs its case, and
prints the seconds and what was computed.
"""

import itertools
import json
import random
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import outsize

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Timing = tuple[float, Any]
Work = Callable[[], Timing]


def generating(model: Path, prompt_tokens: int, max_tokens: int, ram: str | None = None) -> Work:
    """Each call has a new prompt, so that none is cached."""
    llm, prompts = outsize.LLM(model, speculation="off", ram=ram), random.Random(0)
    params = outsize.SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)

    def generate() -> Timing:
        prompt = {"prompt_token_ids": prompts.choices(range(100, 9000), k=prompt_tokens)}
        started = time.perf_counter()
        (output,) = llm.generate(prompt, params)[0].outputs
        return time.perf_counter() - started, [output.token_ids, output.cumulative_logprob]

    generate()
    return generate


def questions(gsm8k: Path, count: int) -> list[dict[str, str]]:
    with gsm8k.open() as lines:
        return list(map(json.loads, itertools.islice(lines, count)))


def last_step(out: Path, timed: str) -> Timing:
    """Earlier ones touch fresh memory, and the first has no update to apply."""
    step = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])
    return step[timed], [step["loss"], step["grad_norm"]]


def train(work: Path, gsm8k: Path) -> Timing:
    rows = [{"prompt": row["question"], "completion": row["answer"]} for row in questions(gsm8k, 6)]
    with tempfile.TemporaryDirectory(dir=work) as out:
        outsize.train(SMALL_MODEL, rows, out, batch_size=2, shuffle=False, save_steps=0)
        return last_step(Path(out), "seconds")


def rollouts(work: Path, gsm8k: Path, lora_rank: int | None) -> Timing:
    def first_differs(completions: list[Any], **_: Any) -> list[float]:
        return [float(place == 0) for place in range(len(completions))]

    rows = [{"prompt": [{"role": "user", "content": r["question"]}]} for r in questions(gsm8k, 6)]
    with tempfile.TemporaryDirectory(dir=work) as out:
        outsize.rl(
            SMALL_MODEL, rows, first_differs, out, ram="3GiB", batch_size=2, num_generations=8,
            max_completion_length=64, lora_rank=lora_rank, shuffle=False, save_steps=0,
        )  # fmt: skip
        return last_step(Path(out), "sampling_seconds")


def main() -> None:
    case, (work, dense, moe, gsm8k) = sys.argv[1], map(Path, sys.argv[2:])
    run = {
        "prefill": lambda: generating(dense, 256, 1),
        "decode": lambda: generating(dense, 1, 12),
        "streamed": lambda: generating(dense, 1, 4, "1.25GiB"),
        "moe": lambda: generating(moe, 1, 32),
        "training": lambda: partial(train, work, gsm8k),
        "rollouts": lambda: partial(rollouts, work, gsm8k, None),
        "lora-rollouts": lambda: partial(rollouts, work, gsm8k, 16),
    }[case]()
    print(flush=True)
    for _ in sys.stdin:
        print(json.dumps(run()), flush=True)


if __name__ == "__main__":
    main()
