"""Ranks that disagree, die or fall silent."""

import re
import signal
import subprocess
import sys
import time

import httpx
import pytest
from support import ranked, tiny
from support.driving import greedy
from support.marks import thorough


def await_url(log):
    deadline = time.monotonic() + ranked.PATIENCE
    while not (found := log.exists() and re.search(r"http://\S+", log.read_text())):
        assert time.monotonic() < deadline, log.read_text()
        time.sleep(0.05)
    return found[0]


def ask(url, **fields):
    body = {"model": "m", "prompt": "a", "max_tokens": 600, "ignore_eos": True} | fields
    return httpx.post(f"{url}/v1/completions", json=body, timeout=60, trust_env=False)


def serving(folder, mode):
    return "serve", folder, "--port=0", "--served-model-name=m", *f"--parallel={mode}".split()


@pytest.mark.parametrize(
    ("mode", "number", "cause"),
    [
        ("pipeline", signal.SIGSTOP, "Rank 2 has been silent for 3 s"),
        thorough("tensor", signal.SIGSTOP, "Rank 2 has been silent for 3 s"),
        thorough("tensor --device=cuda", signal.SIGSTOP, "Rank 2 has been silent for 3 s"),
        thorough("pipeline --device=cuda", signal.SIGSTOP, "Rank 2 has been silent for 3 s"),
        ("pipeline", signal.SIGKILL, "Rank 2 has died"),
    ],
)
def test_a_lost_rank_ends_the_job_and_is_named(mode, number, cause, tiny_folder, tmp_path):
    each = [serving(tiny_folder, mode)] * 3
    with ranked.launched(
        ranked.command, *each, folder=tmp_path, OUTSIZE_RANK_TIMEOUT="3s"
    ) as ranks:
        assert ask(url := await_url(tmp_path / "0.txt"), max_tokens=2).is_success
        ranks[2].signal(number)
        started = time.monotonic()
        if number == signal.SIGSTOP:  # Otherwise the server is idle, and must notice by itself.
            assert ask(url).status_code == 503
        assert [rank.result() for rank in ranks[:2]] == [1, 1]
        assert time.monotonic() - started < 30
    said = (tmp_path / "0.txt").read_text()
    assert cause in said
    assert "Traceback" not in said
    assert not (tmp_path / "1.txt").read_text()


def test_a_signal_to_every_rank_ends_a_server_cleanly(tiny_folder, tmp_path):
    with ranked.launched(
        ranked.command, *[serving(tiny_folder, "auto")] * 2, folder=tmp_path
    ) as ranks:
        assert ask(await_url(tmp_path / "0.txt"), max_tokens=2).is_success
        for rank in ranks[::-1]:
            rank.signal(signal.SIGTERM)
        assert [rank.result() for rank in ranks] == [0, 0]


@pytest.mark.parametrize(
    ("seed", "config", "options", "cause"),
    [
        (1, {}, {}, "disagree on the model's weights"),
        (0, {"rms_norm_eps": 0.1}, {}, "disagree on the model's config.json"),
        (0, {}, {"kv_cache": "f32"}, "disagree on --kv-cache: rank 0 has f16, and rank 1 has f32"),
        (0, {}, {"parallel": "tensor"}, "disagree on the command"),
        (0, {}, {"ram": 1}, "Rank 1 failed: --ram is"),
    ],
)
def test_ranks_that_differ_refuse_to_start(seed, config, options, cause, save):
    own, work = {"parallel": "pipeline"}, ([None], greedy())
    first, second = ranked.outcomes(
        ranked.complete,
        (save(tiny.random_model()), own, *work),
        (save(tiny.random_model(seed=seed, **config)), own | options, *work),
    )
    assert cause in str(first)
    assert isinstance(second, Exception)


def test_impossible_requests_say_why(call, tiny_folder):
    assert "needs a launcher" in call("run", tiny_folder, "a", "--parallel=pipeline").err
    assert "must be one of pipeline, tensor" in call("run", tiny_folder, "a", "--parallel=data").err
    work = tiny_folder, {"parallel": "expert"}, [None], greedy()
    assert "has no experts" in str(ranked.outcomes(ranked.complete, work, work)[0])


@pytest.mark.thorough
def test_torchrun_gives_the_reply_once(call, tiny_folder):
    given = "run", str(tiny_folder), "Why?", "--max-tokens=12"
    launcher = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"
    command = *launcher, f"--master-port={ranked.free_port()}", "-m", "outsize", "--", *given
    done = subprocess.run(
        [*command, "--parallel=tensor"], capture_output=True, text=True, timeout=600, check=False
    )
    assert (done.returncode, done.stdout) == (0, call(*given).out), done.stderr
    assert done.stderr.count("Reply:") == 1
