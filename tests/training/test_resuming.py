"""Runs that were stopped: by an accident, or by a release that labelled their rows otherwise."""

import json
import os
import pty
import shutil
import signal
import subprocess
import tarfile
import time
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest
from support import tuning
from support.driving import COMMAND, flip_byte
from support.marks import thorough

import outsize
from outsize.training.data.masks import RowTokenizer
from outsize.training.metrics import Metrics

FIXTURES = Path(__file__).parents[1] / "fixtures"
ROWS = tuning.chats(6, longest=9)
RELABELLED, UNSURE = "other tokens or labels", "cannot be told"


def length(completions):
    return [len(str(completion)) for completion in completions]


class StoredRun:
    """One of a fixture's, each of which was stopped after step 2 of 5."""

    def __init__(self, archive, kind, folder):
        with tarfile.open(FIXTURES / archive) as files:
            files.extractall(folder, filter="data")
        self.kind, self.model, self.out = kind, folder / "model", folder / kind
        self.data = folder / f"{kind}.jsonl"
        self.options = json.loads((folder / "options.json").read_text())[kind]
        self.steps = tuning.metrics(self.out)

    def resume(self, data=None, **changes):
        options, data = self.options | changes, data or self.data
        if self.kind == "rl":
            return outsize.rl(self.model, data, length, self.out, **options)
        return outsize.train(self.model, data, self.out, **options)

    def rows(self, old="", new=""):
        return [json.loads(x) for x in self.data.read_text().replace(old, new).splitlines()]

    def assert_carried_on(self):
        steps = tuning.metrics(self.out)
        assert (steps[:2], len(steps)) == (self.steps, 5)
        assert tuning.tensors(self.out)


def after_step(number, act):
    add = Metrics.add

    def adding(metrics, record):
        add(metrics, record)
        if record["step"] == number:
            act()

    return mock.patch.object(Metrics, "add", adding)


@pytest.mark.parametrize("kind", ["chats", "alpaca", "rl"])
@pytest.mark.parametrize("archive", ["run-v1-chats.tar.xz", thorough("run-v2.tar.xz")])
def test_a_stored_run_resumes_on_its_own_rows_alone(archive, kind, tmp_path, caplog):
    """Version 1 trained no end token with this template, dropped reasoning and Alpaca's history,
    and let a user's text become special tokens."""
    run = StoredRun(archive, kind, tmp_path)
    for other in run.rows("A tree?", "A bush?"), run.rows()[::-1], run.rows()[:-1]:
        with pytest.raises(outsize.OutsizeError, match="the data differs"):
            run.resume(other)
    with pytest.raises(outsize.OutsizeError, match="--chat-template-kwargs was not given"):
        run.resume(chat_template_kwargs={"enable_thinking": False})
    run.resume()
    run.assert_carried_on()
    assert RELABELLED in caplog.text or "v1" not in archive
    assert UNSURE not in caplog.text
    caplog.clear()
    run.resume()
    assert RELABELLED not in caplog.text


def test_a_run_over_a_gguf_file_goes_on_as_the_release_that_packed_it_would(tmp_path, cache_dir):
    """That release multiplied by fp32 activations, and knew a model by its packed slabs."""
    run = StoredRun("run-v2-gguf.tar.xz", "chats", tmp_path)
    run.model, changed = tmp_path / "model.gguf", tmp_path / "changed.gguf"
    shutil.copy(run.model, changed)
    flip_byte(changed, changed.stat().st_size - 1000)
    with pytest.raises(outsize.OutsizeError, match="the model differs"):
        outsize.train(changed, run.data, run.out, **run.options)
    with (
        after_step(3, lambda: signal.raise_signal(signal.SIGINT)),
        pytest.raises(KeyboardInterrupt),
    ):
        run.resume()
    run.model = shutil.copy(run.model, tmp_path / "copied.gguf")
    run.resume()
    run.assert_carried_on()
    expected = json.loads((tmp_path / "losses.json").read_text())
    assert [step["loss"] for step in tuning.metrics(run.out)] == expected
    assert not (cache_dir / "models").exists()


def test_version_1_s_rows_are_recognised_under_a_template_that_reads_the_clock(tmp_path, caplog):
    run = StoredRun("run-v1-chats.tar.xz", "chats", tmp_path)
    template = run.model / "chat_template.jinja"
    template.write_text("{% if strftime_now('%Y') == '' %}?{% endif %}" + template.read_text())
    with pytest.raises(outsize.OutsizeError, match="the data differs"):
        run.resume(run.rows()[::-1])
    run.resume()
    assert UNSURE not in caplog.text


def test_rows_that_version_1_reshaped_resume_with_a_doubt_but_once(tmp_path, caplog):
    run = StoredRun("run-v1-chats.tar.xz", "calls", tmp_path)
    with (
        after_step(3, lambda: signal.raise_signal(signal.SIGINT)),
        pytest.raises(KeyboardInterrupt),
    ):
        run.resume()
    assert UNSURE in caplog.text
    with pytest.raises(outsize.OutsizeError, match="the data differs"):
        run.resume(run.rows("Again", "Anew"))
    run.resume()
    run.assert_carried_on()


def test_a_run_of_version_2_outlives_another_change_of_labels(tmp_path, caplog, monkeypatch):
    run, tokenize = StoredRun("run-v2.tar.xz", "chats", tmp_path), RowTokenizer.tokenize
    monkeypatch.setattr(
        RowTokenizer, "tokenize", lambda self, row: tokenize(self, row._replace(trained=[1]))
    )
    template = run.model / "chat_template.jinja"
    template.write_text("Hello. " + (own := template.read_text()))
    with pytest.raises(outsize.OutsizeError, match="the data differs"):
        run.resume()
    template.write_text(own)
    run.resume()
    run.assert_carried_on()
    assert (RELABELLED in caplog.text, UNSURE in caplog.text) == (True, False)


def command(verb, model, folder):
    own = ["--reward", "regex:a", "--num-generations", 2, "--max-completion-length", 2]
    data = tuning.write_jsonl(folder / "rows.jsonl", ROWS)
    words = [verb, model, "--data", data, "--out", folder / "out", "--batch-size", 1]
    return [*map(str, words + own * (verb == "rl"))]


def saved_step(out):
    return json.loads((out / "state/checkpoint.json").read_text())["run"]["step"]


@pytest.mark.parametrize("verb", ["train", "rl"])
def test_hang_ups_save_a_checkpoint(verb, tiny_folder, tmp_path, out, call):
    def hang_up():
        for _ in range(2):
            assert callable(signal.getsignal(signal.SIGHUP))
            signal.raise_signal(signal.SIGHUP)

    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # `nohup` may have started the tests.
    with after_step(2, hang_up):
        run = call(*command(verb, tiny_folder, tmp_path))
    assert signal.signal(signal.SIGHUP, before) == signal.SIG_DFL
    assert (run.code, saved_step(out)) == (130, 2)


@pytest.mark.parametrize("verb", ["train", thorough("rl")])
def test_a_run_goes_on_when_its_log_is_closed(verb, tiny_folder, tmp_path, out, call, monkeypatch):
    reader, writer = os.pipe()
    with os.fdopen(writer, "w") as log, after_step(2, lambda: os.close(reader)):
        monkeypatch.setattr("sys.stderr", log)
        run = call(*command(verb, tiny_folder, tmp_path))
    assert (run.code, len(tuning.metrics(out))) == (0, 6)


@pytest.mark.thorough
@pytest.mark.parametrize("verb", ["train", "rl"])
def test_a_terminal_that_closes_leaves_a_checkpoint(verb, tiny_folder, tmp_path, out):
    screen, terminal = pty.openpty()
    words = ["setsid", "--ctty", *COMMAND, *command(verb, tiny_folder, tmp_path), "--epochs", "999"]
    os.set_blocking(screen, False)
    with subprocess.Popen(words, stdin=terminal, stdout=terminal, stderr=terminal) as process:
        log = out / "metrics.jsonl"
        while process.poll() is None and not (log.exists() and log.stat().st_size):
            with suppress(BlockingIOError):
                os.read(screen, 1 << 16)
            time.sleep(0.05)
        os.close(screen)
    os.close(terminal)
    assert 0 < saved_step(out) == len(tuning.metrics(out)) < 999
