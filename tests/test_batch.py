"""`outsize batch`."""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from openai.types.chat import ChatCompletion
from support import embedders, tiny
from support.adapters import save_adapter
from support.driving import greedy

from outsize import LLM
from outsize.batching.job import BatchJob
from outsize.engine.scheduler import Scheduler
from outsize.engine.worker import Worker

FIXTURES = Path(__file__).parent / "fixtures"
KILLED = """
import os
from outsize.batching.journal import Journal
from outsize.cli.app import main

record = Journal.record
Journal.record = lambda *x, **y: record(*x, **y) or x[0].answered < 5 or os.kill(os.getpid(), 9)
main()
"""


def row(number, **body):
    opening = ["One long opening, which several share. ", "And another of much the same kind. "]
    messages = [{"role": "user", "content": f"{opening[number % 2] * 2}{number}"}]
    own = {"model": "gpt-4o", "messages": messages, "max_tokens": 3 + number, "temperature": 0}
    head = {"custom_id": f"id-{number}", "method": "POST", "url": "/v1/chat/completions"}
    return head | {"body": own | body}


ROWS = [row(number) for number in range(12)]


@pytest.fixture
def batch(call, tiny_folder, tmp_path):
    def run(rows, *options, model=tiny_folder):
        lines = rows if isinstance(rows, bytes) else "\n".join(map(json.dumps, rows)).encode()
        (data := tmp_path / "requests.jsonl").write_bytes(lines)
        done = call(
            "batch", model, "--data", data, "--out", out := tmp_path / "out.jsonl", *options
        )
        if done.code == 0:
            done.results = list(map(json.loads, out.read_text().splitlines()))
            done.bodies = [each["response"]["body"] for each in done.results]
            out.unlink()
        assert "Traceback" not in done.err
        return done

    return run


def texts(done):
    return [body["choices"][0]["message"]["content"] for body in done.bodies]


def test_results_keep_their_order_and_requests_go_by_prefix(
    batch, tiny_folder, tmp_path, monkeypatch
):
    opened, open_handle = [], Worker.open
    monkeypatch.setattr(Worker, "open", lambda *x: opened.append(x[1]) or open_handle(*x))
    done = batch(ROWS)
    with LLM(tiny_folder) as llm:
        chats = [each["body"]["messages"] for each in ROWS]
        replies = llm.chat(chats, [greedy(3 + number) for number in range(12)])
    assert texts(done) == [each.outputs[0].text for each in replies]
    assert [each["custom_id"] for each in done.results] == [each["custom_id"] for each in ROWS]
    usages = [ChatCompletion.model_validate(body).usage for body in done.bodies]
    assert sum(each.prompt_tokens_details.cached_tokens >= 64 for each in usages) == 10
    prompts = [handle.requests[0].result.prompt_token_ids for handle in opened]
    assert prompts == sorted(prompts)
    assert not list(tmp_path.glob("out.*"))


@pytest.mark.thorough
@pytest.mark.usefixtures("miniature")
def test_it_fills_the_cache_without_preempting(batch, monkeypatch):
    rows, widths, schedule = (
        [row(n, max_tokens=90, ignore_eos=True) for n in range(24)],
        [],
        Scheduler.schedule,
    )

    def watched(self):
        widths.append(len(work := schedule(self)))
        assert not self.preemptions
        return work

    monkeypatch.setattr(Scheduler, "schedule", watched)
    assert batch(rows, f"--ram={96 * 1024 + 700}KiB", "--max-model-len=256").code == 0
    assert 2 < max(widths) < len(rows)


def test_a_bad_request_fails_alone(batch):
    others = [
        {"custom_id": 7, "url": "/v1/completions", "body": {"prompt": ["a", "b"], "logprobs": 1}},
        {"custom_id": "r", "url": "/v1/responses", "body": {"input": "a", "max_output_tokens": 2}},
        {"custom_id": "e", "url": "/v1/embeddings", "body": {"input": "a"}},
    ]
    done = batch(
        [
            row(0, stream=True),
            row(1, n=0),
            row(2, messages=ROWS[0]["body"]["messages"] * 99),
            *others,
        ]
    )
    assert [each["response"]["status_code"] for each in done.results] == [
        400,
        400,
        400,
        200,
        200,
        400,
    ]
    assert done.bodies[2]["error"]["code"] == "context_length_exceeded"
    assert "4 of them are errors" in done.err


def test_embeddings_and_adapters(batch, tmp_path):
    body = {"custom_id": "1", "url": "/v1/embeddings", "body": {"input": embedders.TEXTS}}
    with LLM(folder := embedders.save_with_modules(tmp_path / "bert")) as llm:
        data = batch([body], model=folder).bodies[0]["data"]
        assert [each["embedding"] for each in data] == embedders.vectors(llm)
    save_adapter(tiny.random_model(), tmp_path / "tuned")
    done = batch([row(9, model="tuned"), row(8, model="tunde")], "--lora", tmp_path / "tuned")
    assert done.bodies[1]["error"]["code"] == "model_not_found"
    assert done.bodies[0]["choices"] != batch([row(9)]).bodies[0]["choices"]


def test_files_as_people_save_them(batch):
    expected, shouting = (
        texts(batch(ROWS[:2])),
        [{"Custom_ID": n, "URL": "chat/completions", "Body": ROWS[n]["body"]} for n in (0, 1)],
    )
    text = "\r\n\r\n".join(map(json.dumps, ROWS[:2])) + "\r\n"
    for data in (
        text.encode("utf-8-sig"),
        text.encode("utf-16"),
        json.dumps(shouting, indent=1).encode(),
    ):
        assert texts(batch(data)) == expected


@pytest.mark.parametrize(
    ("rows", "complaint"),
    [
        ([], "has no requests"),
        ([ROWS[0], ROWS[0]], 'line 2: the custom_id "id-0" comes twice'),
        ([ROWS[0], ROWS[1]["body"]], "line 2: each row must be like"),
        ([ROWS[0] | {"url": "/v1/images"}], "url must be one of"),
        ([ROWS[0] | {"method": "GET"}], "must be POST"),
        (b'{"custom_id": "1",}', "not valid JSON"),
    ],
)
def test_a_bad_file_is_refused_before_the_model_is_opened(batch, rows, complaint, tmp_path):
    assert complaint in batch(rows, model="no/such/model").err
    assert not list(tmp_path.glob("out.*"))


@pytest.mark.thorough
def test_it_resumes_after_a_kill(batch, tiny_folder, tmp_path, save, monkeypatch):
    expected, out = texts(batch(ROWS)), tmp_path / "out.jsonl"
    words = "batch", tiny_folder, "--data", tmp_path / "requests.jsonl", "--out", out
    assert subprocess.run([sys.executable, "-c", KILLED, *words], check=False).returncode == -9
    assert "Resume with that" in batch(ROWS, model=save(tiny.random_model(seed=1))).err
    answered, record = [], BatchJob._record
    monkeypatch.setattr(BatchJob, "_record", lambda *x: answered.append(x[1]) or record(*x))
    done = batch(ROWS)
    assert (texts(done), len(answered)) == (expected, 7)
    assert "Resuming after 5 of 12" in done.err
    out.write_text("precious")
    assert "is there already" in batch(ROWS).err
    assert out.read_text() == "precious"


def test_a_journal_of_format_1_resumes_and_a_later_one_is_refused(batch, tiny_folder, tmp_path):
    def restore(statement):
        shutil.copy(FIXTURES / "batch-v1.sqlite", path := tmp_path / "out.jsonl.partial")
        with closing(sqlite3.connect(path, isolation_level=None)) as database:
            database.execute(statement)

    restore(f"UPDATE model SET name = '{tiny_folder} (original)'")
    done = batch([ROWS[0], row(1, max_tokens=1)])
    assert done.bodies[0] == {"stored": "id-0"}
    assert done.bodies[1]["usage"]["completion_tokens"] == 1  # Its row has changed.
    restore("PRAGMA user_version = 2")
    assert "newer Outsize" in batch(ROWS).err
