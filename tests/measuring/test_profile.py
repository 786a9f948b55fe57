import json
import time
from collections import Counter

import pytest
from support import tiny

from outsize.checkpoint.source_file import SourceFile
from outsize.measuring import profile
from outsize.reporting.timeline import Span


def spans(path):
    trace = json.loads(path.read_text())
    return [e for e in trace["traceEvents"] if e["ph"] == "X"], trace["otherData"]["seconds"]


@pytest.mark.usefixtures("miniature")
def test_a_streamed_run(call, tiny_folder, tmp_path, monkeypatch):
    read = SourceFile.read
    monkeypatch.setattr(SourceFile, "read", lambda *given: time.sleep(0.003) or read(*given))
    command = (
        "run",
        tiny_folder,
        "Hi",
        "--raw",
        "--max-tokens=4",
        "--ram=700KiB",
        "--speculation=off",
    )
    run = call(*command, "--profile", tmp_path / "trace.json")
    assert (run.code, run.out) == (0, call(*command).out)
    assert "Arithmetic  Padding  Memory  I/O waits  Host" in run.err
    events, seconds = spans(tmp_path / "trace.json")
    assert {event["cat"] for event in events} == {"phase", "kernel", "wait", "disk"}
    assert set(seconds) - {"idle"} == {"loading", "prefill", "decode"}
    steps = [event for event in events if event["name"] == "decode"]
    assert len(steps) == 3
    assert sum(seconds["decode"].values()) == pytest.approx(sum(e["dur"] for e in steps) / 1e6)
    assert all(part > 0 for part in seconds["decode"].values())

    start, end = steps[0]["ts"], steps[0]["ts"] + steps[0]["dur"]
    work = Counter()
    for event in events:
        if event["name"] == "matmul" and start <= event["ts"] <= end:
            work.update(event["args"])
    shapes = [
        p.shape
        for n, p in tiny.random_model().named_parameters()
        if p.ndim == 2 and "embed" not in n
    ]
    assert work["operations"] == sum(2 * rows * columns for rows, columns in shapes)
    padded = sum(2 * -(-rows // 16) * 16 * -(-columns // 32) * 32 for rows, columns in shapes)
    assert work["operations"] + work["padding"] == padded


@pytest.mark.usefixtures("fixed_rates")
def test_training(call, tiny_folder, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"text": "one two"}\n' * 4)
    given = "--data", tmp_path / "rows.jsonl", "--out", tmp_path / "out", "--batch-size=2"
    assert call("train", tiny_folder, *given, "--profile", tmp_path / "trace.json").code == 0
    events, seconds = spans(tmp_path / "trace.json")
    assert {"weight gradient", "input gradient", "attention gradient", "update"} < {
        e["name"] for e in events
    }
    assert seconds["training"]["arithmetic"] > 0


def test_a_phase_within_another_is_counted_once_and_a_fault_loses_nothing(tmp_path):
    def work():
        with profile.profiling(tmp_path / "trace.json", 1, print), Span("phase", "outer"):
            with Span("phase", "inner"), Span("wait", "transfer"):
                time.sleep(0.2)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        work()
    events, seconds = spans(tmp_path / "trace.json")
    wait, inner, outer = sorted(event["dur"] / 1e6 for event in events)
    assert seconds["inner"]["I/O waits"] == pytest.approx(wait)
    assert sum(seconds["outer"].values()) == pytest.approx(outer - inner, abs=1e-6)


def test_its_limit_and_a_bad_place(call, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(profile, "MOST_SPANS", 50)
    assert "ends after 50 spans" in call("pack", tiny_folder, "--profile", tmp_path / "t").err
    assert len(spans(tmp_path / "t")[0]) == 50
    for place in tmp_path, tmp_path / "missing/t":
        assert "Name another --profile" in call("pack", tiny_folder, "--profile", place).err
    call("run", tmp_path / "missing", "Hi", "--profile", tmp_path / "t")
    assert len(spans(tmp_path / "t")[0]) == 50
