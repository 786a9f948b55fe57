"""Many clients at once, a tenth of whom leave early and a tenth of whom send nonsense."""

import json
import random
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx
import psutil

from benchmarks import setting
from benchmarks.budget import watching
from benchmarks.server import Server
from outsize.system.sizes import MIB, format_size, parse_size

WORDS = ["why", "is", "the", "sky", "blue", "tell", "me", "about", "a", "fox", "語", "🙂"]
NONSENSE = [None, -1, 1e308, 2**70, "", "\ud800", [], [[]], {}, {"type": "x"}, [{"role": 1}], True]
SCHEMA = {"type": "object", "properties": {"sure": {"type": "boolean"}}, "required": ["sure"]}


def sound_request(rng: random.Random) -> tuple[str, dict[str, Any]]:
    text = "Answer briefly. " + " ".join(rng.choices(WORDS, k=rng.randint(1, 20)))
    messages, limit = [{"role": "user", "content": text}], rng.randint(1, 12)
    schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
    tools = [{"type": "function", "function": {"name": "check", "parameters": SCHEMA}}]
    chat = {"messages": messages, "max_tokens": limit}
    path, body = rng.choice(
        [
            ("completions", {"prompt": text, "max_tokens": limit, "n": 2, "logprobs": 2}),
            ("chat/completions", chat | {"stop": ["."], "logit_bias": {"5": 1}}),
            ("chat/completions", chat | {"response_format": schema}),
            ("chat/completions", chat | {"tools": tools, "tool_choice": "required"}),
            ("responses", {"input": messages, "max_output_tokens": limit}),
            ("messages", chat | {"system": "Be kind."}),
        ]
    )
    common = {"stream": rng.random() < 0.5, "priority": rng.randint(-1, 1), "temperature": 0.8}
    return f"/v1/{path}", body | common


def spoil(value: Any, rng: random.Random) -> Any:
    """Replaces one value, at any depth."""
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.15:
        return rng.choice(NONSENSE)
    copy = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy[key] = spoil(value[key], rng)
    return copy


def visit(http: httpx.Client, number: int) -> tuple[str, object]:
    rng = random.Random(number)
    path, body = sound_request(rng)
    kind = {0: "leaving", 1: "malformed"}.get(number % 10, "sound")
    content = json.dumps(spoil(body, rng) if kind == "malformed" else body)
    if kind == "malformed" and rng.random() < 0.2:
        content = content[: rng.randrange(len(content))]
    patience = httpx.Timeout(600, read=rng.choice([0.01, 0.3, 2]) if kind == "leaving" else 600)
    try:
        with http.stream("POST", path, content=content, timeout=patience) as response:
            if kind == "leaving":
                next(response.iter_bytes())
            elif response.is_success and b'"error":{' in response.read():
                return kind, "failed in the stream"
            return kind, response.status_code
    except httpx.ReadTimeout:
        return kind, "left"


def crowd(server: Server, numbers: range, clients: int) -> Counter[tuple[str, object]]:
    limits = httpx.Limits(max_connections=clients, max_keepalive_connections=0)
    with (
        httpx.Client(base_url=server.url, limits=limits, trust_env=False) as http,
        ThreadPoolExecutor(clients) as pool,
    ):
        outcomes = Counter(pool.map(lambda number: visit(http, number), numbers))
    server.wait_for("sequences:running", 0, 0)
    return outcomes


def main() -> None:
    parser = setting.parser(__doc__)
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--ram", default="800MiB")
    arguments = parser.parse_args()
    setting.print_machine()
    arguments.work.mkdir(parents=True, exist_ok=True)
    outcomes: Counter[tuple[str, object]] = Counter()
    with (
        tempfile.TemporaryDirectory(dir=arguments.work) as cache,
        Server(
            arguments.model, "--weights=q8", "--ram", arguments.ram, "--cache-dir", cache
        ) as server,
        watching(server.process.pid) as marks,
    ):
        for first in range(0, 2000, 400):
            outcomes += crowd(server, range(first, first + 400), clients=64)
            metrics, resident = (
                server.metrics(),
                psutil.Process(server.process.pid).memory_info().rss,
            )
            store = sum(value for name, value in metrics.items() if name.startswith("ram_bytes"))
            print(
                f"After {first + 400}: {resident / MIB:.0f} MiB resident, "
                f"{(resident - store) / MIB:.0f} of them outside the Store; "
                f"{metrics['kv_pages:held']:.0f} pages held",
                flush=True,
            )
    print(
        ", ".join(
            f"{count} {kind}: {result}"
            for (kind, result), count in sorted(outcomes.items(), key=str)
        )
    )
    print(f"No fault: {setting.verdict({r for _, r in outcomes} <= {200, 400, 404, 'left'})}")
    peak = sum(marks.values())
    print(f"Peak {format_size(peak)}: {setting.verdict(peak < parse_size(arguments.ram, '--ram'))}")


if __name__ == "__main__":
    main()
