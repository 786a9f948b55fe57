"""One side of `benchmarks.release`. Any release can run it: it uses only the public interface.

For each line of its input, which names a case, it prints the seconds and what was computed.
"""

import itertools
import json
import random
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import outsize

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Timing = tuple[float, Any]


def generate(llm: outsize.LLM, prompt_tokens: int, max_tokens: int) -> Timing:
    """Each length has its own prompt, so that none is cached."""
    prompt = random.Random(prompt_tokens + max_tokens).choices(range(100, 9000), k=prompt_tokens)
    params = outsize.SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
    started = time.perf_counter()
    (output,) = llm.generate({"prompt_token_ids": prompt}, params)[0].outputs
    return time.perf_counter() - started, [output.token_ids, output.cumulative_logprob]


def prefill(model: Path) -> Timing:
    with outsize.LLM(model, speculation="off") as llm:
        generate(llm, 511, 1)
        return generate(llm, 512, 1)


def decode(model: Path, tokens: int, ram: str | None = None) -> Timing:
    with outsize.LLM(model, speculation="off", ram=ram) as llm:
        generate(llm, 1, 4)
        return generate(llm, 1, tokens)


def questions(gsm8k: Path, count: int) -> list[dict[str, str]]:
    with gsm8k.open() as lines:
        return list(map(json.loads, itertools.islice(lines, count)))


def last_step(out: Path, timed: str) -> Timing:
    """Earlier ones touch fresh memory, and the first has no update to apply."""
    step = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])
    return step[timed], [step["loss"], step["grad_norm"]]


def train(work: Path, gsm8k: Path) -> Timing:
    rows = [{"prompt": row["question"], "completion": row["answer"]} for row in questions(gsm8k, 8)]
    with tempfile.TemporaryDirectory(dir=work) as out:
        outsize.train(SMALL_MODEL, rows, out, batch_size=4, shuffle=False, save_steps=0)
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
    work, dense, moe, gsm8k = map(Path, sys.argv[1:])
    cases = {
        "prefill": partial(prefill, dense),
        "decode": partial(decode, dense, 48),
        "streamed": partial(decode, dense, 12, "1.25GiB"),
        "moe": partial(decode, moe, 128),
        "training": partial(train, work, gsm8k),
        "rollouts": partial(rollouts, work, gsm8k, None),
        "lora-rollouts": partial(rollouts, work, gsm8k, 16),
    }
    for line in sys.stdin:
        print(json.dumps(cases[line.strip()]()), flush=True)


if __name__ == "__main__":
    main()
