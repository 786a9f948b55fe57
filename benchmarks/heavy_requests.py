"""What one heavy request costs a server: its peak memory, the longest gap in another client's
stream, and the longest that a new client waits for its first token."""

import json
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from benchmarks import setting
from benchmarks.server import Server
from outsize.reporting.terminal import table
from outsize.system.sizes import KIB, MIB, format_size, parse_size

Json = dict[str, Any]
TEXT, CHAT, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/responses"
COUNT = "/v1/messages/count_tokens"
LARGE = 8 * MIB - 4 * KIB  # Just within the limit on a body.
ENDLESS = {"ignore_eos": True, "max_tokens": 1000, "seed": 0}


def _tokens(count: int, first: int = 0) -> list[int]:
    return [10 + (first + 7 * place) % 250 for place in range(count)]


def _says(text: str, times: int = 1) -> Json:
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n in range(times)]
    return {"messages": turns, "max_tokens": 1}


def _object(properties: int) -> Json:
    fields = {f"field_{n}": {"type": "string", "maxLength": 9 + n} for n in range(properties)}
    return {"type": "object", "properties": fields, "required": list(fields)}


def _shaped(choices: int, **structure: object) -> Json:
    return {"prompt": "Hi", "n": choices, "structured_outputs": structure} | ENDLESS


def _nested(depth: int, width: int) -> object:
    return [_nested(depth - 1, width)] if depth else [0] * width


def _tools(count: int, parameters: object, strict: bool = False) -> Json:
    tool = {"type": "function", "parameters": parameters, "strict": strict}
    return {"input": "Hi", "tools": [tool | {"name": f"tool_{n}"} for n in range(count)]}


_ECHO = {"echo": True, "logprobs": 5, "max_tokens": 1}
CASES: dict[str, Callable[[], tuple[str, Json]]] = {
    "an ordinary request": lambda: (CHAT, _says("Hi") | ENDLESS | {"max_tokens": 50}),
    "echo, logprobs, n=128": lambda: (TEXT, {"prompt": _tokens(600), "n": 128} | _ECHO),
    "the same, streamed": lambda: (
        TEXT,
        {"prompt": _tokens(600), "n": 128, "stream": True} | _ECHO,
    ),
    "top_logprobs=20, n=128": lambda: (
        CHAT,
        _says("Hi") | ENDLESS | {"n": 128, "max_tokens": 400, "logprobs": True, "top_logprobs": 20},
    ),
    "n=128, no max_tokens": lambda: (CHAT, _says("Hi") | ENDLESS | {"n": 128, "max_tokens": None}),
    "250 prompts, scored": lambda: (
        TEXT,
        {"prompt": [_tokens(500, n) for n in range(250)]} | _ECHO,
    ),
    "250 prompts, logit_bias": lambda: (
        TEXT,
        {"prompt": ["Hi"] * 250, "logit_bias": dict.fromkeys(range(49_000), 1)},
    ),
    "top_p, hot, n=128": lambda: (
        TEXT,
        {"prompt": "Hi", "n": 128, "temperature": 100, "top_p": 0.99} | ENDLESS,
    ),
    "256 long stops, n=128": lambda: (
        TEXT,
        {"prompt": "-" * 999, "n": 128, "temperature": 0}
        | {"stop": ["-" * 4096, *(f"--{n:x<4094}" for n in range(255))]}
        | ENDLESS,
    ),
    "1,024 bad words": lambda: (
        TEXT,
        {"prompt": ["Hi"] * 64, "bad_words": [f"{n:-<128}" for n in range(1024)]},
    ),
    "4 MB of dashes": lambda: (TEXT, {"prompt": "-" * 4_000_000}),
    "1 MB of dashes": lambda: (TEXT, {"prompt": "-" * 1_000_000}),
    "8 MiB of spaces": lambda: (CHAT, _says(" " * LARGE)),
    "8 MiB and an emoji": lambda: (CHAT, _says("😀\n" + "-" * LARGE)),
    "32 prompts of dashes": lambda: (TEXT, {"prompt": ["-" * 250_000] * 32, "echo": True}),
    "8,191 messages": lambda: (CHAT, _says("", 8191)),
    "2 MB and an emoji": lambda: (CHAT, _says("😀\n" + "-" * 2_000_000)),
    "90,000 messages": lambda: (CHAT, _says("", 90_001)),
    "/tokenize, dashes": lambda: ("/tokenize", {"prompt": "-" * 1_200_000}),
    "/tokenize, CJK": lambda: ("/tokenize", {"prompt": "語" * (LARGE // 6)}),
    "count_tokens, dashes": lambda: (COUNT, _says("-" * 1_200_000)),
    "145,000 empty objects": lambda: (CHAT, _says("Hi") | {"metadata": [{}] * 145_000}),
    "512 tools": lambda: (
        RESPONSES,
        _tools(512, _object(20)) | {"max_output_tokens": 8, "stream": True},
    ),
    "a deep tool": lambda: (RESPONSES, _tools(1, {"enum": _nested(55, 290_000)})),
    "200 strict tools": lambda: (
        RESPONSES,
        _tools(200, _object(4), strict=True) | {"max_output_tokens": 8},
    ),
    "a 512 KiB schema": lambda: (TEXT, _shaped(1, json=_object(7500))),
    "a large schema, n=128": lambda: (TEXT, _shaped(128, json=_object(2000))),
    "a small schema, n=128": lambda: (TEXT, _shaped(128, json=_object(10))),
    "20,000 choices": lambda: (TEXT, _shaped(4, choice=[f"{n * 7919:x}" for n in range(20_000)])),
    "a costly regex, n=128": lambda: (TEXT, _shaped(128, regex=r"[a-z ]*[aeiou][a-z ]{12}\d")),
}


class Outcome(NamedTuple):
    status: int | None  # None, if it was still at work when the client left.
    seconds: float
    peak: int
    gap: float
    wait: float


@contextmanager
def bystander(server: Server) -> Iterator[list[float]]:
    """The times of another client's tokens, from before the block until after it."""
    times: list[float] = []
    ticked, done = threading.Event(), threading.Event()
    body = {"prompt": "Once", "logprobs": 0, "stream": True} | ENDLESS

    def listen() -> None:
        while not done.is_set():
            with server.http.stream("POST", TEXT, json=body) as response:
                for line in response.iter_lines():
                    if line.startswith("data: {"):
                        times.append(time.monotonic())
                        ticked.set()
                        if done.is_set():
                            return

    (listener := threading.Thread(target=listen)).start()
    ticked.wait(120)
    try:
        yield times
    finally:
        done.set()
        listener.join()


@contextmanager
def newcomers(server: Server) -> Iterator[list[float]]:
    """How long a short request takes, once a second."""
    waits: list[float] = []
    done = threading.Event()

    def ask() -> None:
        while not done.wait(1):
            started = time.monotonic()
            server.http.post(TEXT, json={"prompt": "Hello", "max_tokens": 1})
            waits.append(time.monotonic() - started)

    (asker := threading.Thread(target=ask)).start()
    try:
        yield waits
    finally:
        done.set()
        asker.join()


def measure(server: Server, path: str, body: Json, patience: float) -> Outcome:
    content, status = json.dumps(body).encode(), None
    process = Path(f"/proc/{server.process.pid}")
    (process / "clear_refs").write_text("5")  # Starts the high-water mark afresh.
    with bystander(server) as times, newcomers(server) as waits, suppress(httpx.TimeoutException):
        started = time.monotonic()
        with server.http.stream("POST", path, content=content, timeout=patience) as response:
            for _ in response.iter_raw():
                if time.monotonic() > started + patience:
                    break
            else:
                status = response.status_code
    seconds = time.monotonic() - started
    peak = int(re.findall(r"VmHWM:\s*(\d+)", (process / "status").read_text())[0]) * KIB
    gap = max(later - earlier for earlier, later in pairwise(times))
    return Outcome(status, seconds, peak, gap, max(waits, default=0))


def main() -> None:
    parser = setting.parser(__doc__)
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--ram", default="700MiB")
    parser.add_argument("--seconds", type=float, default=20, help="before the client leaves")
    parser.add_argument("--only", default="", help="a regex for the cases' names")
    arguments = parser.parse_args()
    setting.print_machine()
    options = "--ram", arguments.ram, "--cache-dir", arguments.work / "cache", "--no-prompt-cache"
    rows, outcomes = [["Request", "Status", "Seconds", "Peak", "Longest gap", "Longest wait"]], []
    with Server(arguments.model, *options) as server:
        for name in filter(re.compile(arguments.only).search, CASES):
            outcomes.append(measure(server, *CASES[name](), arguments.seconds))
            status, seconds, peak, *delays = outcomes[-1]
            rows.append([name, str(status or "left"), f"{seconds:.1f}", format_size(peak)])
            rows[-1] += [f"{delay:.2f} s" for delay in delays]
    print(table(rows))
    peak, gap = max(each.peak for each in outcomes), max(each.gap for each in outcomes)
    print(f"Within {arguments.ram}: {setting.verdict(peak < parse_size(arguments.ram, '--ram'))}")
    print(f"No gap over a second: {setting.verdict(gap <= 1)}")


if __name__ == "__main__":
    main()
