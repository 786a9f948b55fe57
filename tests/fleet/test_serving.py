"""Replicas on a real Ray give one server's replies, whatever befalls them."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

import grpc
import httpx
import psutil
import pytest
from support import on_ray, ranked, tiny
from support.adapters import save_adapter
from support.clients import anthropic_client, openai_client
from support.on_ray import always_transfer, command, slow_steps

from benchmarks.server import Server
from outsize.ranks import ray_cluster

OPTIONS = "--served-model-name=tiny", "--no-prompt-cache", "--threads=1", "--ram=1GiB"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tiny.save(
        tiny.random_model(max_position_embeddings=4096), tmp_path_factory.mktemp("m")
    )
    save_adapter(tiny.random_model(), folder / "adapters/tuned")
    return folder


@pytest.fixture(scope="module")
def serve(folder, tmp_path_factory):
    @contextmanager
    def start(*options, patches=()):
        own = "--lora", folder / "adapters", "--cache-dir", tmp_path_factory.mktemp("cache")
        with mock.patch.dict(os.environ, on_ray.environment(), CUDA_VISIBLE_DEVICES=""):
            chosen = {"command": command(*patches)} if patches else {}
            server = Server(folder, *OPTIONS, *own, *options, **chosen)
        with server:
            try:
                yield server
            finally:
                status = server.stop()  # Or its replicas would stay on the cluster.
        assert status == 0
        assert "Traceback" not in server.log

    return start


@pytest.fixture(scope="module")
def single(serve):
    with serve() as server:
        yield server


def completion(seed, length, reply=8, **fields):
    prompt = random.Random(seed).choices(range(3, 250), k=length)
    own = {"prompt": prompt, "max_tokens": reply, "seed": seed, "logprobs": 1, "ignore_eos": True}
    return {"model": "tiny"} | own | fields


def choices(server, body, on_event=lambda count: None):
    """Each choice's events, or the whole reply's choices. A stream must keep its id."""
    if not body.get("stream"):
        return server.http.post("/v1/completions", json=body).raise_for_status().json()["choices"]
    events = []
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                events.append(json.loads(line[6:]))
                on_event(len(events))
    assert len({(each["id"], each["created"]) for each in events}) == 1
    return sorted((each["choices"][0] for each in events), key=lambda choice: choice["index"])


def totals(server):
    """The metrics of each deployment, like `prompt_tokens_total:replicas:ram`."""
    return server.metrics(without="replica")


@pytest.mark.thorough
def test_replicas_with_prefill_apart(serve, single):
    """On a Ray that the command starts. One test has it all, since that takes long."""
    options = "--replicas=2", "--prefill-replicas=1", "--api-key=key"
    with serve(*options, patches=(always_transfer, slow_steps)) as fleet:
        assert fleet.http.get("/v1/models").status_code == 401
        assert fleet.http.get("/health").status_code == fleet.http.get("/").status_code == 200
        ports = listening(fleet.process.pid)
        assert {ip for ip, _ in ports} <= {"127.0.0.1", "::ffff:127.0.0.1", "::1", "::"}
        assert {call_without_a_token(port) for ip, port in ports if ip == "::"} <= {
            "UNAUTHENTICATED"
        }
        fleet.http.headers["authorization"] = "Bearer key"
        bodies = [completion(1, 700), completion(2, 300, model="tuned", n=2), completion(3, 5)]
        assert [choices(fleet, body) for body in bodies] == [choices(single, x) for x in bodies]
        found = totals(fleet)
        assert found["prompt_tokens_total:replicas:replica"] == 688 + 288
        assert found["prompt_tokens_total:prefill:computed"] == 1000
        assert fleet.http.get("/status").json()["replicas"] == 3
        for route, body in ("/v1/completions", b'{"prompt": 1}'), ("/api/chat", b"{"), ("/x", b""):
            ours, theirs = (each.http.post(route, content=body) for each in (fleet, single))
            assert (ours.status_code, ours.json()) == (theirs.status_code, theirs.json())

        def kill_the_busy_one(count):
            if count == 30:
                (busy,) = on_ray.busy_replicas(fleet)
                busy.kill()

        body = completion(4, 100, 150, stream=True, n=2, echo=True)
        assert choices(fleet, body, kill_the_busy_one) == choices(single, body)
        assert totals(fleet)["moved_requests_total"] == 1


def listening(pid):
    """The addresses that its descendants listen at."""
    found = set()
    for process in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error):
            found |= {x.laddr for x in process.net_connections() if x.status == "LISTEN"}
    return found


def call_without_a_token(port):
    with (
        grpc.insecure_channel(f"127.0.0.1:{port}") as channel,
        pytest.raises(grpc.RpcError) as refusal,
    ):
        channel.unary_unary("/ray.serve.ASGIService/HandleRequest")(b"", timeout=20)
    return refusal.value.code().name


@pytest.fixture(scope="module")
def address():
    with on_ray.cluster(4) as address:
        yield address


@pytest.mark.thorough
def test_clients_stored_responses_and_a_prefix_from_another_replica(serve, single, address):
    with serve(
        "--replicas=2", "--ray-address", address, patches=(always_transfer, slow_steps)
    ) as fleet:

        def converse(server):
            client, texts, last = openai_client(server), [], None
            for text in "one", "two", "three":
                last = client.responses.create(
                    model="tiny",
                    input=text,
                    temperature=0,
                    max_output_tokens=16,
                    previous_response_id=last and last.id,
                )
                texts.append((last.output_text, last.usage.input_tokens))
            chat = {"model": "tiny", "max_tokens": 9, "extra_body": {"temperature": 0}}
            with anthropic_client(server).messages.stream(
                messages=[{"role": "user", "content": "a"}], **chat
            ) as stream:
                return texts, "".join(stream.text_stream)

        assert converse(fleet) == converse(single)
        # Streams with one prefix crowd its replica, until the other is worth its fetching.
        choices(fleet, completion(1, 200))
        bodies = [completion(1, 200, 250, temperature=0.5 + n / 10) for n in range(5)]
        with ThreadPoolExecutor(5) as clients:
            replies = [(time.sleep(0.7), clients.submit(choices, fleet, x))[1] for x in bodies]
            found = [each.result() for each in replies]
        assert found == [choices(single, body) for body in bodies]
        assert totals(fleet)["prompt_tokens_total:replicas:replica"] == 192
        # A client that leaves takes its request along.
        with fleet.http.stream(
            "POST", "/v1/completions", json=completion(2, 9, 3000, stream=True)
        ) as response:
            next(response.iter_lines())
        deadline = time.monotonic() + 20
        while totals(fleet)["sequences:replicas:running"]:
            assert time.monotonic() < deadline


@pytest.mark.thorough
def test_a_burst_scales_up_and_a_stream_outlives_the_drain(serve, single, address):
    options = (
        "--replicas=1:2",
        "--target-ttft=50ms",
        "--downscale-delay=2s",
        "--ray-address",
        address,
    )
    with serve(*options, patches=(slow_steps,)) as fleet, ThreadPoolExecutor(24) as clients:
        deadline, seeds = time.monotonic() + 120, iter(range(10**6))
        while totals(fleet)["replicas:replicas"] < 2:
            assert time.monotonic() < deadline
            list(
                clients.map(
                    choices, [fleet] * 48, [completion(next(seeds), 900, 2) for _ in range(48)]
                )
            )
        bodies = [completion(n, 9, 1800, stream=True) for n in range(2)]
        found = list(clients.map(choices, [fleet] * 2, bodies))
        assert found == [choices(single, body) for body in bodies]
        after = totals(fleet)
        assert (after["replicas:replicas"], after["moved_requests_total"]) == (1, 1)


@pytest.mark.thorough
def test_a_replica_that_is_a_group_of_ranks_loses_one(serve, single, address):
    options = "--replicas=2", "--parallel=pipeline", "--ranks=2", "--ray-address", address
    with serve(*options, patches=(slow_steps,)) as fleet:

        def kill_the_followers(count):
            for rank in on_ray.actors("_run") if count == 20 else ():
                os.kill(rank.pid, signal.SIGKILL)

        body = completion(1, 300, 100, stream=True)
        assert choices(fleet, body, kill_the_followers) == choices(single, body)
        assert totals(fleet)["moved_requests_total"] >= 1


@pytest.mark.thorough
def test_a_replica_that_cannot_start_says_why(serve, address):
    with pytest.raises(RuntimeError, match="Error: --ram is 100 MiB, too little") as refusal:
        serve("--replicas=1", "--ram=100MiB", "--ray-address", address).__enter__()
    assert "Traceback" not in str(refusal.value)


@pytest.mark.thorough
def test_the_application_of_a_config_file(folder, single, address, tmp_path):
    """As KubeRay deploys it, behind Serve's own proxy."""
    port, config = ranked.free_port(), tmp_path / "serve.json"
    arguments = {"model": str(folder), "replicas": 2, "threads": 1, "served-model-name": "tiny"}
    application = {"name": "outsize", "import_path": "outsize.fleet:app", "args": arguments}
    http = {"proxy_location": "HeadOnly", "http_options": {"host": "127.0.0.1", "port": port}}
    config.write_text(json.dumps(http | {"applications": [application]}))
    run = [sys.executable, "-c", "from ray.serve.scripts import cli; cli()", "run"]
    with ExitStack() as stack:
        process = stack.enter_context(subprocess.Popen([*run, "--address", address, config]))
        stack.callback(process.send_signal, signal.SIGINT)
        client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)
        for _ in range(120):
            try:
                client.get("/health").raise_for_status()
                break
            except httpx.HTTPError:
                time.sleep(0.5)
        fleet = mock.Mock(http=client)
        for body in completion(1, 50), completion(2, 50, stream=True):
            assert choices(fleet, body) == choices(single, body)
        assert "<html" in client.get("/").text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--replicas=3:2"], "a range like 2:8"),
        (["--replicas=0"], "from 1 to 1,024"),
        (["--prefill-replicas=1"], "--prefill-replicas needs --replicas"),
        (["--ray-address=auto"], "--ray-address needs --replicas"),
        (["--replicas=2", "--target-ttft=1s"], "needs --replicas MIN:MAX"),
        (["--replicas=2", "--parallel=tensor"], "give --parallel and --ranks"),
        (["--replicas=2", "--train-dir=x"], "cannot go with --model-dir or --train-dir"),
        (["--replicas=2", "--profile=x.json"], "cannot go with --profile"),
    ],
)
def test_options_that_do_not_go_together(options, message, call):
    result = call("serve", "model", *options)
    assert result.code == 1
    assert message in result.err


def test_without_ray_the_options_say_what_to_install(call, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(ray_cluster, "find_spec", lambda name: None)
    (data := tmp_path / "rows.jsonl").write_text('{"prompt": "a"}')
    learning = "rl", tiny_folder, "--data", data, "--reward=regex:a", "--out", tmp_path / "out"
    for arguments in ("serve", tiny_folder, "--replicas=2"), (*learning, "--workers=2"):
        assert 'needs Ray. In a checkout, run `pip install ".[ray]"`' in call(*arguments).err


def test_only_the_modules_for_ray_import_it():
    source = Path(ray_cluster.__file__).parents[1]
    lines = {x: x.read_text().splitlines() for x in source.rglob("*.py")}
    using = [
        x for x in lines if any(line.startswith(("import ray", "from ray")) for line in lines[x])
    ]
    assert {path.parent.name for path in using} == {"fleet", "distributed"}
    code = "import sys, outsize.cli.fleet_report, outsize.fleet.serving, outsize.reinforcement.api;"
    subprocess.run([sys.executable, "-c", code + "assert 'ray' not in sys.modules"], check=True)
