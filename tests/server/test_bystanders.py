"""One heavy request, or one careless client, must not hurt the others."""

import json
import re
import resource
import signal
import socket
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from support import tiny
from support.requests import ENDLESS, HELLO

from benchmarks.server import Server
from outsize.system.sizes import KIB, MIB


def start(folder):
    """Its tokenizer merges dashes, as real ones do, so that a huge prompt has few tokens."""
    shape = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    model = tiny.save(tiny.random_model(max_position_embeddings=30_000, **shape), folder / "model")
    described = json.loads((model / "tokenizer.json").read_text())
    for power in range(7):
        half = "-" * 2**power
        described["model"]["vocab"][half * 2] = len(described["model"]["vocab"])
        described["model"]["merges"].append([half, half])
    (model / "tokenizer.json").write_text(json.dumps(described))
    names = [f"--served-model-name={name}" for name in ("first", "second", "first")]
    return Server(model, *names, "--ram=4GiB", "--no-prompt-cache", "--cache-dir", folder / "cache")


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with ExitStack() as servers:
        yield [], lambda: servers.enter_context(start(tmp_path_factory.mktemp("bystanders")))


@pytest.fixture
def served(running):
    """One server for all the tests, unless one has stopped it."""
    started, start_another = running
    if not started or started[-1].process.poll() is not None:
        started.append(start_another())
    yield started[-1]
    assert "Traceback" not in started[-1].log


def growth(server, path, body):
    """The reply, and how far it took the server's memory above what that was before."""
    process = Path(f"/proc/{server.process.pid}")
    (process / "clear_refs").write_text("5")
    before = server.metrics()["process_resident_memory_bytes"]
    reply = server.http.post(path, json=body).json()
    return reply, int(
        re.search(r"VmHWM:\s*(\d+)", (process / "status").read_text())[1]
    ) * KIB - before


def connect(server):
    return socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])))


def logged(server, pattern):
    deadline = time.monotonic() + 10
    while not (found := re.search(pattern, server.log, re.M)) and time.monotonic() < deadline:
        time.sleep(0.01)
    return found


def test_every_served_name_works(served):
    assert [model["id"] for model in served.http.get("/v1/models").json()["data"]] == [
        "first",
        "second",
    ]
    for given, answered in ("first", "first"), ("second", "second"), (None, "first"):
        reply = served.http.post("/v1/completions", json={"model": given, "prompt": "Hi"})
        assert reply.json()["model"] == answered


def test_each_request_gets_one_line_in_the_log(served):
    body = {"messages": HELLO, "max_tokens": 3, "ignore_eos": True}
    usage = served.http.post("/v1/chat/completions?key=secret", json=body).json()["usage"]
    served.http.post("/v1/completions", json={"prompt": "Hi", "a\nforged \x1bc": 1})
    served.http.get("/a%0Aforged%20line")
    chat = rf"POST /v1/chat/completions 200 \S+s model='first' prompt={usage['prompt_tokens']} "
    assert logged(served, rf"^[\d :-]+ 127.0.0.1 {chat}cached=0 reply=3 finish='length'$")
    assert logged(served, r"POST /v1/completions 400 \S+ error='a\\nforged \\x1bc is not")
    assert logged(served, "GET /a%0Aforged%20line 404")
    assert not re.search("^forged|Hello|secret|/metrics", served.log, re.M)


def test_echoed_scores_for_many_choices_take_little_memory(served):
    body = {"prompt": "Hello " * 15, "echo": True, "logprobs": 20, "n": 128, "max_tokens": 1}
    served.http.post("/v1/completions", json=body | {"n": 1})
    reply, grown = growth(served, "/v1/completions", body)
    assert {len(choice["logprobs"]["top_logprobs"]) for choice in reply["choices"]} == {92}
    assert grown < 12 * MIB


def test_a_huge_prompt_of_few_tokens_takes_little_memory(served):
    reply, grown = growth(served, "/tokenize", {"prompt": "-" * 128 * 6000})
    assert reply["count"] == 6001
    assert grown < 32 * MIB


def test_refusing_a_body_full_of_faults_takes_little_memory(served):
    many = range(250_000)
    for fields in (
        {"stop": [1 for _ in many]},
        {str(n): 1 for n in many},
        {"logit_bias": dict.fromkeys(many[::2], "")},
    ):
        reply, grown = growth(served, "/v1/completions", {"prompt": "Hi"} | fields)
        assert reply["error"]["type"] == "invalid_request_error"
        assert grown < 64 * MIB


def test_a_client_that_falls_behind_gets_the_same_reply(served):
    body = ENDLESS | {"n": 16, "max_tokens": 150, "logprobs": 20, "seed": 0}
    whole = served.http.post("/v1/completions", json=body | {"stream": False, "logprobs": 0})
    request = json.dumps(body)
    with connect(served) as client:
        done = served.metrics()["generated_tokens_total"] + 16 * 150
        head = f"POST /v1/completions HTTP/1.0\r\nContent-Length: {len(request)}\r\n\r\n"
        client.sendall((head + request).encode())
        served.wait_for("generated_tokens_total", done)
        lines = client.makefile().read().splitlines()
    pieces = [json.loads(line[6:])["choices"][0] for line in lines if line.startswith("data: {")]
    assert len(pieces) < 16 * 150
    for choice in whole.json()["choices"]:
        own = [piece for piece in pieces if piece["index"] == choice["index"]]
        assert "".join(piece["text"] for piece in own) == choice["text"]
        for name in "token_logprobs", "text_offset":
            assert [x for piece in own for x in piece["logprobs"][name]] == choice["logprobs"][name]


def test_idle_connections_cannot_use_up_the_file_descriptors(served):
    limits = resource.prlimit(served.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(served.process.pid, resource.RLIMIT_NOFILE, (100, limits[1]))
    lines = served.log.count("\n")
    with ExitStack() as stack:
        stack.callback(resource.prlimit, served.process.pid, resource.RLIMIT_NOFILE, limits)
        for _ in range(200):
            stack.enter_context(connect(served))
        (newcomer := stack.enter_context(connect(served))).settimeout(20)
        newcomer.sendall(b"GET /v1/models HTTP/1.0\r\n\r\n")
        assert b"200 OK" in newcomer.recv(100)
    assert served.log.count("\n") - lines < 5


def test_a_client_that_stops_reading_does_not_block_shutdown(served):
    body = {"prompt": "Hello " * 99, "echo": True, "logprobs": 20, "n": 128, "max_tokens": 1}
    with served.http.stream("POST", "/v1/completions", json=body | {"stream": True}):
        served.process.send_signal(signal.SIGTERM)
        assert served.process.wait(30) == 0
