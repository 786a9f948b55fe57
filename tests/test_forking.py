"""An `LLM` in a process that forks."""

import multiprocessing
import subprocess
import sys

import pytest

from outsize import LLM, OutsizeError

FORKING = """
import gc, os, sys
from outsize import LLM, OutsizeError, SamplingParams

def say(llm):
    return llm.generate("Hi", SamplingParams(temperature=0))[0].outputs[0].token_ids

llm = LLM(sys.argv[1], threads=2)
expected = say(llm)
if not (child := os.fork()):
    try:
        say(llm)
    except OutsizeError as error:
        print(error, flush=True)
    own = LLM(sys.argv[1], threads=2)
    llm.close()
    del llm
    gc.collect()
    sys.exit(say(own) != expected)
print(os.waitpid(child, 0)[1], say(llm) == expected)
"""


def test_a_child_gets_an_error(tiny_folder):
    def use():
        with pytest.raises(OutsizeError, match="made before a fork"):
            llm.generate("Hi")
        llm.close()

    with LLM(tiny_folder) as llm:
        llm.generate("Hi")
        (child := multiprocessing.get_context("fork").Process(target=use, daemon=True)).start()
        child.join(30)
        assert child.exitcode == 0


@pytest.mark.thorough
def test_a_child_can_make_its_own_and_exit_and_the_parent_carries_on(tiny_folder):
    command = [sys.executable, "-c", FORKING, tiny_folder]
    run = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert run.stdout.splitlines()[-1] == "0 True"
    assert "made before a fork" in run.stdout
