"""Runs the commands over a failing drive. This is a program, started with tests/native/faults.cpp
preloaded. For each line of JSON that it reads it forks the command, and prints what came of it."""

import ctypes
import hashlib
import json
import os
import re
import signal
import sys
import time
import traceback
from pathlib import Path

import httpx
import pytest

from outsize.cli.app import main
from outsize.planning.probe import DriveRate
from outsize.planning.profile import HardwareProfile
from support import ranked, scaling

FAULTS = "full", "read-only", "unreadable", "flipped", "deleted", "interrupted", "killed"
PATIENCE = 40
SHIM = ctypes.CDLL(None)


def start(arguments, log, root, fault, turn):
    if child := os.fork():
        return child
    for descriptor in 1, 2:
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    sys.argv, code = ["outsize", *arguments, f"--cache-dir={root}/cache"], 0
    SHIM.arm(os.fsencode(root), FAULTS.index(fault), ctypes.c_long(turn))
    try:
        main()
    except SystemExit as end:
        code = end.code or 0
    except BaseException:
        traceback.print_exc()
        code = 99
    sys.stdout.flush()
    os._exit(code)


def has_ended(child):
    return os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


def await_either(child, condition=lambda: False):
    deadline = time.monotonic() + PATIENCE
    while not (has_ended(child) or condition()) and time.monotonic() < deadline:
        time.sleep(0.01)


def ask_and_stop(child, log):
    """None stands for a reply that was refused, or lost with the server."""
    await_either(child, lambda: "http://" in log.read_text())
    url, replies = re.search(r"http://\S+", log.read_text()), []
    for first in (5, 6, 5) if url else ():
        body = {
            "model": "m",
            "prompt": [first] * 40,
            "temperature": 0,
            "max_tokens": 4,
            "logprobs": 0,
        }
        try:
            reply = httpx.post(
                f"{url[0]}/v1/completions", json=body, timeout=PATIENCE, trust_env=False
            )
            replies.append(reply.json()["choices"] if reply.is_success else None)
        except (httpx.NetworkError, httpx.RemoteProtocolError):
            replies.append(None)
    os.kill(child, signal.SIGTERM)
    return replies


def attempt(arguments, root, fault, turn):
    (log := Path(root).with_name("log.txt")).write_text("")
    child = start(arguments, log, root, fault, turn)
    replies = ask_and_stop(child, log) if arguments[0] == "serve" else []
    await_either(child)
    if hung := not has_ended(child):
        os.kill(child, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    files = [*Path(root).glob("cache/models/*/weights.outsize")] * (arguments[0] == "pack")
    files += Path(root).glob("out/*.safetensors")
    result = replies + [hashlib.sha256(path.read_bytes()).hexdigest() for path in files]
    chances = SHIM.count_chances()
    return {
        "code": code,
        "hung": hung,
        "log": log.read_text(),
        "result": result,
        "chances": chances,
    }


if __name__ == "__main__":
    assert ranked  # It has done the imports.
    patch = pytest.MonkeyPatch()
    scaling.shrink(patch)
    scaling.fix_rates(patch)
    patch.setattr(HardwareProfile, "drive", lambda *_: DriveRate(1e9, 4096, 1))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for line in sys.stdin:
        print(json.dumps(attempt(*json.loads(line))), flush=True)
