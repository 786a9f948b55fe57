"""Replicas on a real Ray, with several nodes on this machine and one thread each. The parts that
need more cores than that use a SIMULATED accelerator."""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from benchmarks import setting, simulated_device
from benchmarks.server import COMMAND, Server
from outsize.fleet import routing
from outsize.measuring import latency, traces
from outsize.measuring.load import LoadGenerator

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import on_ray

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PLAIN = "--threads=1", "--no-prompt-cache", "--speculation=off", "--no-request-log"
INSTALL = "benchmarks.simulated_device:SERVING.install"


def round_robin() -> None:
    """The peer. Ties go to the replica that has been unused longest."""
    routing._Replica.seconds = lambda *_: 0
    routing.Router.holder = lambda *_: None


@contextmanager
def serving(
    address: str | None, model: object, *options: object, patch: str = ""
) -> Iterator[Server]:
    own = ("--ray-address", address) if address else ()
    command = (*on_ray.command()[:-1], patch) if patch else COMMAND
    device = ["--device=cuda", "--vram=600MiB"] if patch == INSTALL else ["--device=cpu"]
    with Server(model, *PLAIN, *device, *own, *options, command=command) as server:
        try:
            yield server
        except Exception as error:
            error.add_note(server.log)
            raise
        finally:
            server.stop()


def stream(
    server: Server, body: dict[str, Any], route: str = "completions"
) -> tuple[list[Any], float]:
    """Its events' choices, and the time to the first."""
    started, first, choices = time.perf_counter(), 0.0, []
    with server.http.stream("POST", f"/v1/{route}", json=body | {"stream": True}) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                first = first or time.perf_counter() - started
                choices += json.loads(line[6:])["choices"]
    return choices, first


def noise(tokens: int, reply: int, seed: int | None = None) -> dict[str, Any]:
    prompt = random.Random(seed).choices(range(3, 250), k=tokens)
    return {"prompt": prompt, "max_tokens": reply, "ignore_eos": True, "logprobs": 0, "seed": seed}


@contextmanager
def under_load(clients: int, work: Callable[[], object]) -> Iterator[None]:
    """Each client does the work over and over. A failure is raised at the end."""
    over = threading.Event()

    def client() -> None:
        while not over.is_set():
            work()

    with ThreadPoolExecutor(clients) as threads:
        running = [threads.submit(client) for _ in range(clients)]
        try:
            yield
        finally:
            over.set()
        for each in running:
            each.result()


def rate(given: argparse.Namespace, address: str) -> None:
    rates = {}
    for replicas in 1, 4:
        with (
            serving(address, given.simulated, f"--replicas={replicas}", patch=INSTALL) as server,
            under_load(
                12 * replicas,
                lambda server=server: stream(server, noise(96, random.randint(8, 40))),
            ),
        ):
            marks = []
            for seconds in 10, 50:
                time.sleep(seconds)
                marks.append(
                    (
                        server.metrics("replica")["generated_tokens_total:replicas"],
                        time.perf_counter(),
                    )
                )
        rates[replicas] = (marks[1][0] - marks[0][0]) / (marks[1][1] - marks[0][1])
    ratio = rates[4] / rates[1]
    print(
        f"SIMULATED: {rates[1]:.1f} tokens/s on one replica, {rates[4]:.1f} on four: "
        f"{ratio:.2f}x; target 3.5: {setting.verdict(ratio >= 3.5)}"
    )


def prefixes(given: argparse.Namespace, address: str) -> None:
    """Each turn adds 50 words, and has a reply of 12 tokens."""
    words = given.text.read_text().split()

    def converse(server: Server, number: int) -> list[Any]:
        messages, replies = [], []
        for turn in range(5):
            at = 50 * (5 * number + turn)
            messages.append({"role": "user", "content": " ".join(words[at : at + 50])})
            body = {"messages": messages, "max_tokens": 12, "seed": number, "logprobs": True}
            (choice,) = (
                server.http.post("/v1/chat/completions", json=body)
                .raise_for_status()
                .json()["choices"]
            )
            messages.append({"role": "assistant", "content": choice["message"]["content"]})
            replies.append(choice)
        return replies

    found = {}
    fleets = {
        "one server": (None,),
        "prefix": (address,),
        "round-robin": (address, "benchmarks.fleet:round_robin"),
    }
    for name, (own, *patch) in fleets.items():
        with (
            serving(own, SMALL, *["--replicas=4"] * bool(own), patch="".join(patch)) as server,
            ThreadPoolExecutor(6) as clients,
        ):
            replies = list(clients.map(converse, [server] * 12, range(12)))
            metrics = server.metrics("replica")
        tier = "prompt_tokens_total:" + "replicas:" * bool(own)
        found[name] = metrics[tier + "computed"], replies
        print(
            f"  {name}: {found[name][0]:,.0f} prompt tokens computed, "
            f"{metrics[tier + 'replica']:,.0f} fetched",
            flush=True,
        )
    share, is_same = (
        found["prefix"][0] / found["round-robin"][0],
        all(x == replies for _, x in found.values()),
    )
    print(
        f"{share:.0%} of round-robin's; target 60%: {setting.verdict(share <= 0.6)}. "
        f"One server's bits: {setting.verdict(is_same)}"
    )


def kills(given: argparse.Namespace, address: str) -> None:
    bodies, outcomes = [noise(24, 120, seed) for seed in range(6)], []
    with serving(None, SMALL) as server, ThreadPoolExecutor(6) as clients:
        expected = [choices for choices, _ in clients.map(stream, [server] * 6, bodies)]
    with serving(address, SMALL, "--replicas=3") as server:

        def ask() -> None:
            number = random.randrange(len(bodies))
            outcomes.append(stream(server, bodies[number])[0] == expected[number])

        with under_load(6, ask):
            for _ in range(given.kills):
                while (
                    len(busy := on_ray.busy_replicas(server)) < 1
                    or server.metrics()["replicas:replicas"] < 2
                ):
                    time.sleep(0.5)
                random.choice(busy).kill()
                time.sleep(1.5)
        moved = server.metrics()["moved_requests_total"]
    print(
        f"{given.kills} kills moved {moved:.0f} streams. {sum(outcomes)} of {len(outcomes)} had "
        f"one server's tokens and log-probabilities: {setting.verdict(all(outcomes))}"
    )


def autoscaling(given: argparse.Namespace, address: str) -> None:
    def until(done: Callable[[float], bool]) -> str:
        started = time.perf_counter()
        while (
            not done(now := server.metrics()["replicas:replicas"])
            and time.perf_counter() < started + 120
        ):
            time.sleep(1)
        return (
            f"{now:.0f} after {time.perf_counter() - started:.0f} s: {setting.verdict(done(now))}"
        )

    with serving(
        address, given.simulated, "--replicas=1:4", "--downscale-delay=3s", patch=INSTALL
    ) as server:
        with under_load(32, lambda: stream(server, noise(300, 8))):
            print(
                f"SIMULATED: a burst on 1 replica makes them {until(lambda now: now == 4)}",
                flush=True,
            )
        print(f"Quiet makes them {until(lambda now: now == 1)}")


def transfer(given: argparse.Namespace, address: str) -> None:
    """All have the ingress, and take turns. On the cluster the replicas are on different nodes."""
    times: dict[str, list[float]] = {"alone": [], "network": [], "shared memory": []}
    options, apart = ("--replicas=1", "--target-tpot=100s"), "--prefill-replicas=1"
    with ExitStack() as stack:
        servers = [
            stack.enter_context(serving(address, given.model, *options)),
            stack.enter_context(serving(address, given.model, *options, apart)),
            stack.enter_context(Server(given.model, *PLAIN, *options, apart)),
        ]
        stack.callback(servers[2].stop)
        for seed in range(1 + given.rounds):
            order = [(seed + n) % len(servers) for n in range(len(servers))]
            found = {n: stream(servers[n], noise(2000, 1, seed)) for n in order}
            results = [found[n] for n in sorted(found)]
            assert all(choices == results[0][0] for choices, _ in results)
            for own, (_, seconds) in zip(times.values(), results, strict=True):
                own += [seconds] * bool(seed)
            print(" ", *(f"{seconds:.2f} s" for _, seconds in results), flush=True)
        moved = [
            each.metrics("replica")["prompt_tokens_total:replicas:replica"] for each in servers
        ]
    for (name, own), tokens in list(zip(times.items(), moved, strict=True))[1:]:
        each = [a / b - 1 for a, b in zip(own, times["alone"], strict=True)]
        more = statistics.median(each)
        print(
            f"By {name}: {statistics.median(own):.2f} s against "
            f"{statistics.median(times['alone']):.2f}, with {tokens / (1 + given.rounds):,.0f} "
            f"tokens moved: {more:+.1%} ({min(each):+.0%} to {max(each):+.0%}); "
            f"target 10%: {setting.verdict(more < 0.1 and tokens > 0)}"
        )


def simulated(
    model: object, machines: str, arrivals: list[traces.Arrival], folder: Path
) -> dict[str, Any]:
    (fleet := folder / "fleet.toml").write_text(f"[[machine]]\n{machines}")
    rows = ["time,prompt_tokens,output_tokens", *(",".join(map(str, each)) for each in arrivals)]
    (trace := folder / "trace.csv").write_text("\n".join(rows))
    command = [*COMMAND, "plan", str(model), "--fleet", str(fleet), "--trace", str(trace), "--json"]
    return json.loads(subprocess.check_output(command))["runs"][0]


def simulator(given: argparse.Namespace, address: str) -> None:
    """The tokenizer has a token for each byte, so prompts take the lengths that were measured."""
    trace, slo = traces.read_trace(given.trace, 90, 0.025), latency.Slo(3, 0.1)
    trace = [each._replace(reply_tokens=4 * each.reply_tokens) for each in trace]
    with serving(address, given.simulated, "--replicas=3", patch=INSTALL) as server:
        client = LoadGenerator(f"{server.url}/v1", None, None)
        client._extras["allowed_token_ids"] = simulated_device.tiny.word_ids("one", "O", "ST")
        runs = {each: client.replay(traces.at_rate(trace, each)) for each in (1.5, 2.5)}
    for offered, timings in runs.items():
        arrivals = [traces.Arrival(x.due, x.prompt_tokens, x.reply_tokens) for x in timings]
        ours = simulated(
            given.simulated,
            f"count = 3\n{simulated_device.SERVING.machine}",
            arrivals,
            given.simulated.parent,
        )
        both = latency.figures(timings, slo), ours
        figures = {f"p90 {name}": [each[name]["p90"] for each in both] for name in ("ttft", "tpot")}
        figures["tokens/s"] = [each["reply_tokens"] / each["seconds"] for each in both]
        for name, (real, predicted) in figures.items():
            off = predicted / real - 1
            print(
                f"SIMULATED devices, {offered}/s, {name}: {real:.3g} measured, "
                f"{predicted:.3g} predicted: {off:+.0%}; "
                f"target 15%: {setting.verdict(abs(off) <= 0.15)}"
            )


def hour(given: argparse.Namespace, _: str) -> None:
    """The trace's lengths, drawn at random, on 100 workstations with a GPU."""
    lengths, rng = traces.read_trace(given.trace, None, 1), random.Random(0)
    arrivals, now = [], 0.0
    while (now := now + rng.expovariate(given.hourly_rate)) < 3600:
        arrivals.append(rng.choice(lengths)._replace(seconds=round(now, 4)))
    machine = (
        (Path(__file__).parents[1] / "examples/workstation.toml")
        .read_text()
        .replace("[gpu]", "[machine.gpu]")
    )
    started = time.perf_counter()
    run = simulated(setting.MODEL, f"count = 100\n{machine}", arrivals, given.simulated.parent)
    seconds = time.perf_counter() - started
    print(
        f"{run['requests']:,} requests, {run['reply_tokens']:,} tokens of reply, "
        f"p90 TTFT {run['ttft']['p90']:.2f} s: {seconds:.0f} s; "
        f"target 300: {setting.verdict(seconds <= 300)}"
    )


def main() -> None:
    parts = {
        each.__name__: each
        for each in (rate, prefixes, kills, autoscaling, transfer, simulator, hour)
    }
    parser = setting.parser(__doc__, with_model=False)
    parser.add_argument("--text", type=Path, required=True, help="to cut conversations from")
    parser.add_argument("--trace", type=Path, required=True, help="such as Azure's")
    parser.add_argument("--part", action="append", choices=parts, help="default: all")
    parser.add_argument("--model", default=SMALL, help="for the transfer")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--hourly-rate", type=float, default=100, help="requests a second")
    given = parser.parse_args()
    setting.print_machine()
    os.environ.update(on_ray.environment())
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        given.simulated = simulated_device.SERVING.save_model(Path(scratch) / "model")
        address = "" if given.part == ["hour"] else stack.enter_context(on_ray.cluster(4, gpus=1))
        for name in given.part or parts:
            parts[name](given, address)


if __name__ == "__main__":
    main()
