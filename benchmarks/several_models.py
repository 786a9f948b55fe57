"""A dense model, a mixture and an embedder in one budget: a long mixed load, a switch of model
against restarting `llama-server`, and a busy model beside idle ones."""

import argparse
import json
import os
import random
import statistics
import time
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import psutil

from benchmarks import setting
from benchmarks.budget import watching
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.server import Server
from outsize.checkpoint.cache import Cache
from outsize.system.sizes import MIB, format_size, parse_size

DENSE, MIXTURE = setting.MODEL, "ibm-granite/granite-3.1-1b-a400m-instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
MODELS = DENSE, MIXTURE, EMBEDDER
SHARES = 0.08, 0.12, 0.8  # Of the requests.
QUIET_SECONDS = 9  # By then an idle model has no claim to memory.
Call = tuple[str, str]  # A route, and a body.


def calls_for(model: str, words: list[str], rng: random.Random) -> list[Call]:
    """Forty, over each protocol that the model has."""
    found = []
    for _ in range(40):
        at = rng.randrange(len(words) - 100)
        text = " ".join(words[at : at + rng.randint(2, 60 if model == EMBEDDER else 8)])
        chat, limit = [{"role": "user", "content": text}], rng.randint(1, 4)
        sampled = {"max_tokens": limit, "seed": at, "temperature": 0.8}
        options = {"options": {"num_predict": limit, "seed": at}, "logprobs": True}
        choices: list[tuple[str, dict[str, Any]]] = [
            ("/v1/completions", sampled | {"prompt": text, "logprobs": 1}),
            ("/v1/chat/completions", sampled | {"messages": chat, "logprobs": True}),
            ("/api/generate", options | {"prompt": text, "raw": True}),
        ]
        if model == EMBEDDER:
            choices = [(route, {"input": text}) for route in ("/v1/embeddings", "/api/embed")]
            choices.append(("/v1/rerank", {"query": words[at], "documents": [text, text[:9]]}))
        route, body = rng.choice(choices)
        found.append((route, json.dumps(body | {"model": model})))
    return found


def answer(http: httpx.Client, call: Call) -> tuple[int, list[Any]]:
    """The status, and all that the model computed."""
    response = http.post(call[0], content=call[1])
    lines = map(json.loads, response.text.splitlines())
    kept = "choices", "data", "embeddings", "results", "response", "logprobs", "error"
    return response.status_code, [line.get(key) for line in lines for key in kept]


def load(given: argparse.Namespace) -> None:
    rng, words = random.Random(0), given.text.read_text().split()
    calls, expected = [calls_for(model, words, rng) for model in MODELS], {}
    for model, own in zip(MODELS, calls, strict=True):
        with Server(model, "--no-prompt-cache") as server, ThreadPoolExecutor(40) as clients:
            expected |= dict(zip(own, clients.map(answer, [server.http] * 40, own), strict=True))
    outcomes, started = Counter[tuple[int, bool]](), time.perf_counter()
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    with (
        Server(*MODELS, "--ram", given.ram, "--no-request-log") as server,
        httpx.Client(base_url=server.url, limits=limits, timeout=600, trust_env=False) as http,
        ThreadPoolExecutor(given.clients) as clients,
        watching(server.process.pid) as marks,
    ):
        for done in range(size := given.requests // 10, given.requests + 1, size):
            chosen = [rng.choice(own) for own in rng.choices(calls, SHARES, k=size)]
            replies = zip(chosen, clients.map(answer, [http] * size, chosen), strict=True)
            outcomes.update((reply[0], reply == expected[call]) for call, reply in replies)
            server.wait_for("sequences:running", 0, 0)
            held, process = server.metrics()["kv_pages:held"], psutil.Process(server.process.pid)
            heap = sum(each.rss for each in process.memory_maps() if each.path == "[heap]")
            print(
                f"After {done:,}, in {time.perf_counter() - started:.0f} s: "
                f"{process.memory_info().rss / MIB:.0f} MiB, {heap / MIB:.0f} in the heap; "
                f"{held:.0f} pages, {process.num_fds()} files, {process.num_threads()} threads",
                flush=True,
            )
    peak = sum(marks.values())
    print(
        f"By status, and by whether they are the bits of the model alone: {dict(outcomes)}: "
        f"{setting.verdict(set(outcomes) == {(200, True)})}\n"
        f"Peak {format_size(peak)}: {setting.verdict(peak < parse_size(given.ram, '--ram'))}"
    )


def drop_from_page_cache(paths: Iterable[Path]) -> None:
    for path in filter(Path.is_file, paths):
        with path.open("rb") as file:
            os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def complete(url: str, model: str, prompt: str, tokens: int) -> list[float]:
    """When each token came."""
    body = {"model": model, "prompt": prompt, "max_tokens": tokens, "ignore_eos": True}
    body |= {"stream": True, "temperature": 0, "logprobs": 0}
    with httpx.stream(
        "POST", f"{url}/v1/completions", json=body, timeout=600, trust_env=False
    ) as reply:
        reply.raise_for_status()
        return [time.perf_counter() for line in reply.iter_lines() if line.startswith("data: {")]


def switch(given: argparse.Namespace) -> None:
    """Each model is called once the other has had the memory to itself. Both engines have bf16."""
    llama, rng, words = LlamaCpp(given.work), random.Random(0), given.text.read_text().split()
    files = {model: llama.gguf(model, "BF16") for model in (DENSE, MIXTURE)}
    llama.program("llama-server")
    stored = [path for model in files for path in setting.checkpoint(model).iterdir()]
    times: dict[str, list[tuple[float, float]]] = {model: [] for model in files}
    with Server(*MODELS, "--ram", given.ram, "--no-prompt-cache") as server:
        for model, other in [(MIXTURE, DENSE), (DENSE, MIXTURE)] * given.rounds:
            prompt = " ".join(words[(at := rng.randrange(len(words) - 24)) : at + 24])
            drop_from_page_cache([*files.values(), *stored, *Cache(None).root.rglob("*")])
            started = time.perf_counter()
            with llama.serving(files[model], 1, 512) as url:
                theirs = complete(url, model, prompt, 1)[0] - started
            time.sleep(QUIET_SECONDS)
            complete(server.url, other, prompt, 8)
            (own,) = (x for x in server.http.get("/status").json()["models"] if x["name"] == model)
            started = time.perf_counter()
            ours = complete(server.url, model, prompt, 1)[0] - started
            times[model].append((ours, theirs))
            left = format_size(own["ram"]["weights"])
            print(
                f"  {model}: {ours:.2f} s with {left} left in RAM, against {theirs:.2f} s",
                flush=True,
            )
    for model, own in times.items():
        ratio = statistics.median(ours / theirs for ours, theirs in own)
        print(f"{model}: {ratio:.2f} of the time; target 0.5: {setting.verdict(ratio <= 0.5)}")


def beside_idle(given: argparse.Namespace) -> None:
    """Two servers take turns, so that the machine's drift favours neither."""
    options = "--ram", given.ram, "--no-prompt-cache", "--speculation=off"
    with Server(*MODELS, *options) as shared:
        for model, tokens in (DENSE, 24), (MIXTURE, 64):
            shared.http.post("/v1/embeddings", json={"input": "Hello"})
            complete(shared.url, DENSE if model == MIXTURE else MIXTURE, "Hello", 8)
            with Server(model, *options) as single:
                time.sleep(QUIET_SECONDS)
                rates = []
                for _ in range(1 + 2 * given.rounds):
                    runs = [
                        complete(x.url, model, "Once upon a time", tokens) for x in (shared, single)
                    ]
                    rates.append([(len(each) - 1) / (each[-1] - each[0]) for each in runs])
            ratio = statistics.median(ours / alone for ours, alone in rates[1:])
            ours, alone = map(statistics.median, zip(*rates[1:], strict=True))
            print(
                f"{model}: {ours:.1f} tokens/s beside idle models, and {alone:.1f} alone: "
                f"{ratio:.0%}; target 95%: {setting.verdict(ratio >= 0.95)}",
                flush=True,
            )


def main() -> None:
    parts = {"load": load, "switch": switch, "idle": beside_idle}
    parser = setting.parser(__doc__, with_model=False)
    parser.add_argument("--text", type=Path, required=True, help="to cut the prompts from")
    parser.add_argument("--part", action="append", choices=parts, help="default: all")
    parser.add_argument("--ram", default="3GiB")
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--clients", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    setting.print_machine()
    for name in given.part or parts:
        parts[name](given)


if __name__ == "__main__":
    main()
