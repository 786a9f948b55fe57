"""Guards, crowds, clients that leave, restarts and deaths."""

import json
import signal
import sys
from contextlib import ExitStack

import httpx
import pytest
from support.driving import outsize
from support.requests import ENDLESS, HELLO

from benchmarks import soak
from benchmarks.server import Server

SLOW_AND_FRAGILE = """
import time
from outsize.cli.app import main
from outsize.engine import sampler
from outsize.runtime.runner import Runner
from outsize.server import transport

transport.SILENCE_SECONDS, run, next_token = 0.05, Runner.run, sampler.next_token

def run_slowly(self, batch, *rest):
    time.sleep(0.02 + 0.002 * len(batch))
    assert batch.token_ids[-3:] != [66, 6, 66], "The engine dies."
    return run(self, batch, *rest)

def fail_one(cpu, choice, logits):
    assert choice.request.params.seed != 13, "One request fails."
    return next_token(cpu, choice, logits)

Runner.run, sampler.next_token = run_slowly, fail_one
main()
"""


@pytest.fixture
def slow(folder):
    options = ["--target-tpot=1ms", "--max-queue=3", "--no-prompt-cache"]
    with Server(folder, *options, command=[sys.executable, "-c", SLOW_AND_FRAGILE]) as server:
        yield server


def complete(server, **body):
    return server.http.post("/v1/completions", json={"prompt": "Hi", "temperature": 0} | body)


def streaming(server, **body):
    return server.http.stream("POST", "/v1/completions", json=ENDLESS | body)


@pytest.mark.parametrize(
    ("content", "status", "complaint"),
    [
        (b'{"prompt": ', 400, "not valid JSON"),
        (b"\xff", 400, "not valid JSON"),
        (b'{"prompt": "a", "temperature": NaN}', 400, "NaN"),
        (b'{"prompt": "\\ud800"}', 400, "UTF-8"),
        (b"[]", 400, "The body"),
        (b'{"prompt": ' + b"[" * 70 + b"]" * 70 + b"}", 400, "nested more than 64"),
        (b"[" * 100_000, 400, "nested more than 64"),
        (b"[" + b'"ab",' * 600_000, 400, "300,000"),
        (b" " * (9 << 20), 413, "8 MiB"),
        (iter([b" " * (1 << 20)] * 9), 413, "8 MiB"),
        (json.dumps({"prompt": ["a"] * 100, "n": 3}).encode(), 400, "limit of 256"),
    ],
    ids=lambda value: str(value)[:12] if not hasattr(value, "__next__") else "chunked",
)
def test_bad_bodies(server, content, status, complaint):
    response = server.http.post("/v1/completions", content=content)
    assert response.status_code == status
    assert complaint in response.json()["error"]["message"]


def test_a_body_as_an_editor_saves_it(server):
    body = json.dumps(
        {"prompt": "語", "temperature": 0, "max_tokens": 9.0}, indent=1, ensure_ascii=False
    )
    replies = [
        server.http.post("/v1/completions", content=content).json()["choices"]
        for content in (body, body.replace("\n", "\r\n").encode("utf-8-sig"), body.encode("utf-16"))
    ]
    assert replies[0] == replies[1] == replies[2]


def test_defaults_are_loopback_and_no_web_pages(server):
    assert server.url.startswith("http://127.0.0.1:")
    refused = server.http.post("/v1/completions", json={}, headers={"origin": "https://a.example"})
    assert refused.status_code == 403
    assert "access-control-allow-origin" not in refused.headers
    assert server.http.get("/v2/nothing").json()["error"]["type"] == "not_found_error"


def test_api_key_and_cors(folder):
    with Server(folder, "--api-key=secret", "--allow-origin=https://a.example/") as server:

        def status(path="/v1/models", **headers):
            return server.http.get(
                path, headers={k.replace("_", "-"): v for k, v in headers.items()}
            ).status_code

        assert [status(), status("/metrics"), status(authorization="Bearer wrong")] == [401] * 3
        assert status("/health") == status(authorization="bearer secret") == 200
        assert status(x_api_key="secret", origin="https://a.example") == 200
        assert status(x_api_key="secret", origin="https://b.example") == 403
        asking = {"origin": "https://a.example", "access-control-request-method": "POST"}
        allowed = server.http.options("/v1/completions", headers=asking)
        assert allowed.headers["access-control-allow-origin"] == "https://a.example"
        taken = outsize("serve", folder, "--port", server.url.rpartition(":")[2], text=True)
        assert (taken.returncode, "Choose another --host or --port" in taken.stderr) == (1, True)


@pytest.mark.thorough
def test_a_crowd_leaves_no_fault_and_no_page(server):
    outcomes = soak.crowd(server, range(400), clients=32)
    assert outcomes["sound", 200] == 320
    assert outcomes["malformed", 400] > 20
    assert {result for _, result in outcomes} <= {200, 400, "left"}
    assert server.metrics()["kv_pages:held"] == 0


@pytest.mark.thorough
def test_no_value_anywhere_in_a_body_gives_a_500(server):
    outcomes = soak.crowd(server, range(1, 15_000, 10), clients=8)
    assert {result for _, result in outcomes} == {200, 400}


@pytest.mark.thorough
def test_a_slow_prefill_is_kept_alive_and_a_retry_reuses_it(slow):
    assert "--target-tpot is raised to" in slow.log
    prompt = [token % 200 + 3 for token in range(1500)]
    with streaming(slow, prompt=prompt) as response:
        lines = response.iter_lines()
        assert [next(lines) for _ in range(20)] == [": working", ""] * 10
    slow.wait_for("kv_pages:held", 0, 0)
    usage = complete(slow, prompt=prompt, max_tokens=1).json()["usage"]
    assert 0 < usage["prompt_tokens_details"]["cached_tokens"] < 1400

    with pytest.raises(httpx.ReadTimeout):
        slow.http.post("/v1/completions", json=ENDLESS | {"stream": False}, timeout=0.3)
    slow.wait_for("choices_total:abort", 2)
    assert slow.metrics()["kv_pages:held"] == 0


def test_a_full_queue_a_failing_request_and_then_a_drain(slow, cache_dir):
    expected = complete(slow, max_tokens=60, ignore_eos=True).json()["choices"][0]["text"]
    with streaming(slow, max_tokens=60, temperature=0) as bystander:
        with ExitStack() as others:
            others.enter_context(streaming(slow, n=2))
            full = complete(slow)
            assert (full.status_code, full.headers["retry-after"]) == (429, "1")
        slow.wait_for("choices_total:abort", 2)
        slow.wait_for("sequences:running", 0, 1)
        assert complete(slow, logit_bias={"999": 1}).status_code == 400
        assert complete(slow, seed=13).status_code == 500
        slow.process.send_signal(signal.SIGTERM)
        events = [line.removeprefix("data: ") for line in bystander.iter_lines() if "data" in line]
    assert events.pop() == "[DONE]"
    assert "".join(json.loads(event)["choices"][0]["text"] for event in events) == expected
    assert slow.stop(None) == 0
    assert not (cache_dir / "prompts").exists()


@pytest.mark.thorough
def test_if_the_engine_dies_clients_hear_and_the_process_fails(slow):
    with streaming(slow) as response:
        assert complete(slow, prompt=[66, 6, 66]).status_code == 503
        assert "The engine has failed" in response.read().decode().splitlines()[-2]
    assert slow.stop(None) == 1
    assert "The engine dies" in slow.log


@pytest.mark.thorough
def test_prompts_survive_a_kill(folder):
    body = {"messages": [*HELLO * 120], "temperature": 0, "max_tokens": 8, "logprobs": True}
    with Server(folder) as server:
        first = server.http.post("/v1/chat/completions", json=body).json()
        pages = first["usage"]["prompt_tokens"] // 16
        server.wait_for("disk_written_bytes_total:kv", pages * 12288)
    with Server(folder) as server:
        again = server.http.post("/v1/chat/completions", json=body).json()
        assert server.metrics()["prompt_tokens_total:disk"] == 16 * pages
    assert again["choices"] == first["choices"]
    assert first["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == 16 * pages


def test_the_load_generator_gets_the_lengths_that_it_asks_for(call, server, tmp_path):
    (tmp_path / "trace.csv").write_text("time,prompt_tokens,output_tokens\n0,5,30\n0.05,9,7\n")
    run = call("bench", "--url", server.url, "--trace", tmp_path / "trace.csv", "--json")
    (figures,) = json.loads(run.out)["runs"]
    assert (run.code, figures["reply_tokens"], figures["cut_short"]) == (0, 37, 0)
