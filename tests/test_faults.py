"""Each fault of a drive or a user, at a random moment of packing, serving and training. The command
recovers or says what is wrong, and running it again gives the very result of an untroubled run."""

import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
from itertools import cycle, repeat
from pathlib import Path

import pytest
from support import tuning
from support.faulting import FAULTS
from support.marks import thorough

TESTS = Path(__file__).parent
# A server that is already stopping may still get the signal that is meant to stop it.
ENDINGS = {"interrupted": (0, 130, -signal.SIGTERM), "killed": (-signal.SIGKILL, 0)}


@pytest.fixture(scope="module")
def attempt(tmp_path_factory):
    shim = tmp_path_factory.mktemp("shim") / "faults.so"
    subprocess.run(
        [
            "g++",
            "-shared",
            "-fPIC",
            "-std=c++17",
            "-U_FORTIFY_SOURCE",
            TESTS / "native/faults.cpp",
            "-o",
            shim,
        ],
        check=True,
    )
    environment = os.environ | {
        "LD_PRELOAD": str(shim),
        "PYTHONPATH": str(TESTS),
        "OMP_NUM_THREADS": "1",
    }
    command, pipes = [sys.executable, "-m", "support.faulting"], subprocess.PIPE
    with subprocess.Popen(command, env=environment, stdin=pipes, stdout=pipes, text=True) as driver:

        def run(arguments, root, fault, turn=1 << 40):
            print(json.dumps([arguments, str(root), fault, turn]), file=driver.stdin, flush=True)
            outcome = json.loads(driver.stdout.readline())
            assert not outcome["hung"], outcome["log"]
            assert "Traceback" not in outcome["log"], outcome["log"]
            return outcome

        yield run


def command_for(verb, root):
    options = {
        "pack": "",
        "serve": "--port=0 --served-model-name=m --ram=99000KiB "
        "--max-model-len=64 --speculation=off",
        "train": f"--data={root}/rows.jsonl --out={root}/out --ram=3MiB "
        "--batch-size=2 --max-steps=4 --save-steps=1 --lr=0.01",
    }
    return [verb, f"{root}/model", "--threads=2", *options[verb].split()]


VERBS = "pack", "serve", "train"
EVERY = [thorough(verb, fault, 12) for verb in VERBS for fault in FAULTS]


@pytest.mark.parametrize(
    ("verb", "fault", "turns"), [*zip(cycle(VERBS), FAULTS, repeat(1)), *EVERY]
)
def test_a_fault(verb, fault, turns, attempt, tiny_folder, tmp_path):
    root, rng = tmp_path / "drive", random.Random(f"{verb} {fault} {turns}")
    shutil.copytree(tiny_folder, root / "model")
    tuning.write_jsonl(root / "rows.jsonl", tuning.chats(8, longest=12))
    command = command_for(verb, root)

    def afresh(*turn):
        for name in "cache", "out", "gone":
            shutil.rmtree(root / name, ignore_errors=True)
        if fault == "flipped" and verb != "train":  # Only a packed copy has checksums at once.
            attempt(command_for("pack", root), root, fault)
        return attempt(command, root, fault, *turn)

    sound = afresh()
    assert (sound["code"], None in sound["result"]) == (0, False), sound["log"]
    assert sound["result"]
    assert sound["chances"]
    for part in range(turns):
        turn = int((part + rng.random()) * sound["chances"] / turns)
        struck = afresh(turn)
        said = f"at call {turn}: {struck['log']}"
        assert struck["code"] in ENDINGS.get(fault, (0, 1)), said
        assert struck["code"] != 1 or "Error: " in struck["log"], said
        if verb == "serve" or struck["code"] == 0:
            pairs = zip(struck["result"], sound["result"], strict=False)
            assert all(found in (None, expected) for found, expected in pairs), said
        record = root / "out/state/checkpoint.json"
        saved = record.exists() and json.loads(record.read_text())["run"]["step"]
        again = attempt(command, root, fault)
        assert (again["code"], again["result"]) == (0, sound["result"]), said + again["log"]
        assert not saved or re.search(f"after step {saved}|already finished", again["log"]), said
