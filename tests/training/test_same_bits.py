"""A run's bits depend on its settings alone: not its plan, threads, processor or interruptions."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import time

import pytest
from support import tiny, tuning
from support.families import VARIANTS
from support.marks import thorough

import outsize
from outsize import _native
from outsize.planning import training
from outsize.training.trainer import Trainer

ROWS = tuning.chats(13, longest=40)


@pytest.mark.parametrize("seed", [0, *map(thorough, (1, 2, 3, 4, 5, 6, 7))])
def test_any_plan_gives_the_same_bits(seed, save, miniature, plans, monkeypatch, tmp_path):
    """Each run takes a random one of the plans that fit, and resumes from the one before it."""
    rng = random.Random(seed)
    family, config = VARIANTS[[0, 1, 5, 7, 13, 10, 11, 12][seed]]
    folder = save(tiny.random_model(family, **config))
    options = {"batch_size": 5, "max_steps": 5, "lr": 1e-2, "seed": seed, "eval_data": ROWS[:2]}
    if seed % 2:
        options |= {"lora_rank": 3, "weights": rng.choice(["original", "q8", "q4"])}
    expected = tuning.signature(outsize.train(folder, ROWS, tmp_path / "whole", **options))
    least = tuning.smallest_budget(folder, ROWS, tmp_path / "none", **options)
    ample = plans[0].memory
    monkeypatch.setattr(training, "step_seconds", lambda *_: rng.random() * 1e9)
    step, left = Trainer.step, [0]

    def interrupted(trainer, examples, loss, lr, progress):
        def counting(share):
            left[0] -= 1
            if left[0] == 0:
                if rng.random() < 0.5:
                    raise KeyboardInterrupt  # As if killed: nothing more is saved.
                signal.raise_signal(signal.SIGINT)
            progress(share)

        return step(trainer, examples, loss, lr, counting)

    monkeypatch.setattr(Trainer, "step", interrupted)
    for turn in range(1, 100):
        ram, left[0] = rng.randint(least, ample), rng.randint(1, 20 * turn)
        varied = {"ram": ram, "threads": rng.randint(1, 4), "save_steps": rng.choice([None, 1, 2])}
        try:
            outsize.train(folder, ROWS, tmp_path / "broken", **options | varied)
            break
        except KeyboardInterrupt:
            assert plans[-1].memory <= ram
    assert turn > 1
    assert tuning.signature(tmp_path / "broken") == expected


@pytest.mark.parametrize("lora_rank", [None, thorough(3)])
def test_every_policy_and_instruction_set_gives_the_same_bits(
    lora_rank, save, miniature, monkeypatch, tmp_path
):
    folder = save(tiny.random_model(tie_word_embeddings=True))
    options = {"batch_size": 6, "max_steps": 2, "lr": 1e-2, "lora_rank": lora_rank}
    expected = tuning.signature(outsize.train(folder, ROWS, tmp_path / "kept", **options))
    for kept, spill, recompute in (0, True, False), (1, False, True), (2, True, True):

        def forced(search, kept=kept, spill=spill, recompute=recompute):
            return search.place(
                training.ActivationPolicy(search._needs.step.longest, 3, kept, spill, recompute)
            )

        monkeypatch.setattr(training.Search, "ample", forced)
        monkeypatch.setenv("OUTSIZE_ISA", (_native.supported_isas() * 3)[-1 - kept])
        out = outsize.train(folder, ROWS, tmp_path / str(kept), **options)
        assert tuning.signature(out) == expected


_FORKING = """
import os, sys, outsize
from outsize.checkpoint import in_place
from outsize.memory import arena, usage, weight
from outsize.planning import planner, training
from outsize.training import api, job
from transformers import AutoConfig, AutoTokenizer, LlamaConfig
arena.GRANULE, weight.SLAB_BYTES, usage.process_bytes = 4096, 12288, lambda: 0
in_place.BOUNCE_BYTES = 0
planner.RESERVE_BYTES = training.THREAD_BYTES = training.PARTITION_BYTES = training.TOKEN_BYTES = 0
job.Job.rates = lambda job: training.Rates(1e-3, 2e-3, 1e-3, 2e9, 1e9)
run = api.loop.run
api.loop.run = lambda *given: print("pid", os.getpid(), flush=True) or run(*given)
for line in sys.stdin:
    if not (child := os.fork()):
        outsize.train(*sys.argv[1:], batch_size=2, max_steps=8, save_steps=1, ram=int(line))
        os._exit(0)
    print(os.waitpid(child, 0)[1], flush=True)
"""


@pytest.mark.thorough
def test_a_run_that_is_killed_at_random_moments(tiny_folder, miniature, tmp_path):
    """Each life is a fork, which saves importing torch again."""
    rng, data = random.Random(0), tuning.write_jsonl(tmp_path / "rows.jsonl", ROWS)
    options = {"batch_size": 2, "max_steps": 8}
    expected = tuning.signature(outsize.train(tiny_folder, data, tmp_path / "whole", **options))
    least = tuning.smallest_budget(tiny_folder, data, tmp_path / "none", **options)
    command = [sys.executable, "-c", _FORKING, tiny_folder, data, tmp_path / "broken"]
    pipe, statuses = subprocess.PIPE, []
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, bufsize=1) as parent:
        for life in range(11):
            parent.stdin.write(f"{rng.randint(least, 2 * least)}\n")
            kind, _, child = parent.stdout.readline().partition(" ")
            if kind != "pid":
                break  # It had finished.
            if life < 10:
                time.sleep(rng.uniform(0, 0.4))
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(child), signal.SIGKILL)
            statuses.append(int(parent.stdout.readline()))
        parent.stdin.close()
    assert signal.SIGKILL in statuses
    assert tuning.signature(tmp_path / "broken") == expected
