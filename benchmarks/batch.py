"""`outsize batch` on a streamed model, against a server that is sent one request at a time."""

import json
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

from benchmarks import setting, tuning_runs
from benchmarks.server import Server
from outsize.system.sizes import format_size, parse_size

SPEEDUP = 10
SYSTEM = {"role": "system", "content": "Solve the problem step by step, and end with the answer."}


def main() -> None:
    parser = tuning_runs.parser(__doc__)
    parser.add_argument("--ram", default="1.5GiB")
    parser.add_argument("--requests", type=int, default=64)
    parser.add_argument("--singly", type=int, default=3, help="how many of them are timed alone")
    parser.add_argument("--max-tokens", type=int, default=64)
    given = parser.parse_args()
    setting.print_machine()
    with given.gsm8k.open() as file:
        questions = [json.loads(line)["question"] for line in islice(file, given.requests)]
    common = {"max_tokens": given.max_tokens, "temperature": 0}
    bodies = [common | {"messages": [SYSTEM, {"role": "user", "content": x}]} for x in questions]

    with Server(
        given.model, "--ram", given.ram, "--no-prompt-cache", "--target-tpot=60s"
    ) as server:
        started, url = time.perf_counter(), "/v1/chat/completions"
        alone = [server.http.post(url, json=body).json() for body in bodies[: given.singly]]
        single = sum(x["usage"]["completion_tokens"] for x in alone) / (
            time.perf_counter() - started
        )

    given.work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=given.work) as folder:
        data, out = Path(folder, "requests.jsonl"), Path(folder, "results.jsonl")
        rows = ({"custom_id": str(n), "url": url, "body": body} for n, body in enumerate(bodies))
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        words = (
            "-m",
            "outsize",
            "batch",
            given.model,
            "--data",
            data,
            "--out",
            out,
            "--ram",
            given.ram,
        )
        started = time.perf_counter()
        _, report, peak = tuning_runs.watch([sys.executable, *map(str, words)])
        seconds = time.perf_counter() - started
        results = [json.loads(line)["response"]["body"] for line in out.read_text().splitlines()]
    rate = sum(each["usage"]["completion_tokens"] for each in results) / seconds
    same = [each["choices"] for each in results[: given.singly]] == [x["choices"] for x in alone]
    print(
        f"{report}{rate:.1f} tokens/s, its start included, against {single:.2f} one at a time: "
        f"{rate / single:.1f}x; target {SPEEDUP}: {setting.verdict(rate >= SPEEDUP * single)}\n"
        f"The same replies: {setting.verdict(same)}\n"
        f"Peak {format_size(peak)}: {setting.verdict(peak < parse_size(given.ram, '--ram'))}"
    )


if __name__ == "__main__":
    main()
