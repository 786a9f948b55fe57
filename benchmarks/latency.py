"""What a long prompt does to other streams, and what the prompt cache saves after a restart."""

import json
import random
import signal
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import numpy as np

from benchmarks import setting
from benchmarks.server import Server


def prompt(length: int) -> list[int]:
    return random.choices(range(100, 30_000), k=length)


def stream(server: Server, tokens: list[int], max_tokens: int) -> Iterator[dict[str, Any]]:
    """With logprobs, every token has a chunk, even one that adds no text."""
    body = {"prompt": tokens, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    body |= {"logprobs": 0, "stream": True, "stream_options": {"include_usage": True}}
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        for line in response.iter_lines():
            if line.startswith("data: {"):
                yield json.loads(line.removeprefix("data: "))


def timed(server: Server, tokens: list[int], max_tokens: int) -> tuple[float, int, list[object]]:
    """The time to the first token, the cached tokens, and the reply."""
    start, chunks = time.perf_counter(), stream(server, tokens, max_tokens)
    first, seconds = next(chunks), time.perf_counter() - start
    *rest, last = chunks
    cached = last["usage"]["prompt_tokens_details"]["cached_tokens"]
    return seconds, cached, [chunk["choices"] for chunk in (first, *rest)]


def measure_interference(server: Server) -> None:
    solo, _, _ = timed(server, prompt(4000), 1)
    done = threading.Event()

    def listen() -> list[float]:
        times = []
        for _ in stream(server, prompt(32), 4000):
            times.append(time.perf_counter())
            if done.is_set():
                break
        return times

    with ThreadPoolExecutor(4) as pool:
        listeners = [pool.submit(listen) for _ in range(4)]
        server.wait_for("time_per_output_token_seconds_count", 40)
        start = time.perf_counter()
        shared, _, _ = timed(server, prompt(4000), 1)
        done.set()
    gaps = [b - a for future in listeners for a, b in pairwise(future.result()) if b > start]
    middle, high, worst = 1000 * np.percentile(gaps, [50, 99, 100])
    print(
        f"Prefill of 4,000: {4000 / solo:.1f} tokens/s alone, {4000 / shared:.1f} beside streams, "
        f"{solo / shared:.2f}x; target 0.5x: {setting.verdict(shared <= 2 * solo)}\n"
        f"Their {len(gaps)} gaps: median {middle:.0f} ms, p99 {high:.0f}, worst {worst:.0f}; "
        f"target p99 within 450: {setting.verdict(high <= 450)}",
        flush=True,
    )


def main() -> None:
    arguments = setting.parser(__doc__).parse_args()
    setting.print_machine()
    arguments.work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=arguments.work) as cache:
        options = (arguments.model, "--weights=q8", "--target-tpot=300ms", "--cache-dir", cache)
        options += ("--speculation=off",)  # Replies to random prompts loop, which lookup flatters.
        tokens = prompt(2000)
        with Server(*options) as server:
            cold, _, expected = timed(server, tokens, 32)
            server.stop(signal.SIGKILL)
        with Server(*options) as server:
            warm, cached, reply = timed(server, tokens, 32)
            print(
                f"After a kill: {cached} of 2,000 tokens cached; first in {warm:.2f} s against "
                f"{cold:.1f}, {cold / warm:.0f}x sooner; targets 95% and 10x: "
                f"{setting.verdict(cached >= 1900 and cold >= 10 * warm)}\n"
                f"The same tokens and logprobs: {setting.verdict(reply == expected)}",
                flush=True,
            )
        with Server(*options) as server:
            measure_interference(server)


if __name__ == "__main__":
    main()
