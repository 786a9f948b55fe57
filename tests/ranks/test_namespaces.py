"""Two machines, as network namespaces joined by a virtual cable, each with its own torchrun."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack

import psutil
import pytest
from support import tuning

import outsize

pytestmark = [pytest.mark.thorough, pytest.mark.skipif(os.geteuid() != 0, reason="needs root")]
ASK = """
import httpx, sys
body = {"model": "m", "prompt": "a", "max_tokens": 4}
url = "http://127.0.0.1:8000/v1/completions"
print(httpx.post(url, json=body, timeout=60, trust_env=False).status_code)
"""


class Machines:
    def __init__(self, stack, folder):
        self.names = [f"outsize-{os.getpid()}-{rank}" for rank in (0, 1)]
        self._stack, self._folder = stack, folder
        for name in self.names:
            subprocess.run(["ip", "netns", "add", name], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", name])
        self.ip(0, f"link add cable type veth peer name cable netns {self.names[1]}")
        for rank in 0, 1:
            self.ip(rank, f"address add 192.0.2.{rank + 1}/24 dev cable")
            self.ip(rank, "link set cable up")
            self.ip(rank, "link set lo up")

    def ip(self, rank, words):
        subprocess.run(["ip", "-n", self.names[rank], *words.split()], check=True)

    def python(self, rank):
        return ["ip", "netns", "exec", self.names[rank], sys.executable]

    def start(self, rank, *arguments, restarts=0):
        """Each has a folder and a cache of its own."""
        (home := self._folder / str(rank)).mkdir(exist_ok=True)
        launcher = f"-m torch.distributed.run --nnodes=2 --node-rank={rank} --master-addr=192.0.2.1"
        launcher += f" --max-restarts={restarts} -m outsize --"
        own = {
            "GLOO_SOCKET_IFNAME": "cable",
            "OUTSIZE_RANK_TIMEOUT": "5s",
            "OUTSIZE_CACHE": "cache",
        }
        with (home / "log").open("w") as log:
            process = subprocess.Popen(
                [*self.python(rank), *launcher.split(), *map(str, arguments)],
                cwd=home, env=os.environ | own, stdout=log, stderr=log,
            )  # fmt: skip
        self._stack.callback(end, process)
        return process

    def log(self, rank):
        return (self._folder / str(rank) / "log").read_text()


def end(process):
    if process.poll() is None:
        for each in *psutil.Process(process.pid).children(), process:
            each.kill()
    process.wait()


def await_that(holds):
    deadline = time.monotonic() + 120
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture
def machines(tmp_path):
    with ExitStack() as stack:
        yield Machines(stack, tmp_path)


def test_a_cut_link_fails_the_client_and_ends_both_sides(machines, tiny_folder):
    def ask():
        return int(subprocess.check_output([*machines.python(0), "-c", ASK]))

    given = "serve", tiny_folder, "--parallel=pipeline", "--served-model-name=m"
    launchers = [machines.start(rank, *given) for rank in (0, 1)]
    await_that(lambda: "Serving" in machines.log(0))
    assert ask() == 200
    workers = [psutil.Process(each.pid).children()[0] for each in launchers]
    machines.ip(1, "link set cable down")
    assert ask() == 503
    await_that(lambda: not any(each.is_running() for each in workers))
    assert "Rank 1 has been silent for 5 s" in machines.log(0)
    assert "Rank 0 has been silent for 5 s" in machines.log(1)


def test_training_outlives_a_killed_rank_and_a_cut_link(machines, tiny_folder, tmp_path):
    rows, out = tuning.write_jsonl(tmp_path / "rows.jsonl", tuning.chats(32)), tmp_path / "0/out"
    expected = tuning.metrics(outsize.train(tiny_folder, rows, tmp_path / "alone", max_steps=150))
    given = "train", tiny_folder, "--data", rows, "--out=out", "--max-steps=150", "--save-steps=1"

    def saved():
        path = out / "state/checkpoint.json"
        return json.loads(path.read_text())["run"]["step"] if path.exists() else 0

    launchers = [machines.start(rank, *given, "--parallel=data", restarts=1) for rank in (0, 1)]
    await_that(lambda: saved() >= 3)
    psutil.Process(launchers[1].pid).children()[0].kill()
    await_that(lambda: "Resuming after step" in machines.log(0))
    assert "Rank 1 has died" in machines.log(0)

    resumed = saved()
    await_that(lambda: saved() >= resumed + 3)
    machines.ip(1, "link set cable down")
    assert launchers[0].wait(120)
    assert "Rank 1 has been silent" in machines.log(0)
    end(launchers[1])
    assert saved() >= len(tuning.metrics(out)) - 1

    machines.ip(1, "link set cable up")
    launchers = [machines.start(rank, *given, "--parallel=data") for rank in (0, 1)]
    assert [each.wait(300) for each in launchers] == [0, 0], machines.log(0)
    losses = [[step["loss"] for step in steps] for steps in (tuning.metrics(out), expected)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
