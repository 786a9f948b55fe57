"""Python's work and memory, for models with very many tensors. Work is counted in calls."""

import gc
import json
import re
import subprocess
import sys
import tracemalloc
from contextlib import closing
from functools import partial

import pytest
from support import tiny, tuning
from support.driving import COMMAND, greedy, outsize, signature, smallest_budget
from transformers import AutoConfig

from outsize import train
from outsize.checkpoint import packing
from outsize.engine.engine import Engine
from outsize.measuring.profile import profiling
from outsize.memory import ring, usage
from outsize.planning import planner, probe, training
from outsize.runtime.loading import pack
from outsize.runtime.model_files import ModelFiles
from outsize.runtime.model_planner import ModelPlanner
from outsize.runtime.options import Options
from outsize.system.sizes import KIB, MIB
from outsize.training.trainer import Trainer

MACHINE = """cores = 4
ram = "16GiB"
disk = "99TB"
memory_gb_s = 80
fp32_gflops = 1500
int8_gops = 6000
drive_read_gb_s = 5
drive_write_gb_s = 3
"""
ROWS = [{"text": text} for text in ("Why", "so", "few?", "Hm")]


def calls_in(work):
    """Of Python functions, on this thread."""
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += event == "call"

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    made = {}

    def make(layers, count):
        if (layers, count) not in made:
            model = tiny.random_model(
                "qwen3_moe", num_hidden_layers=layers, num_experts=count, moe_intermediate_size=16,
                hidden_size=32,
            )  # fmt: skip
            made[layers, count] = tiny.save(model, tmp_path_factory.mktemp("mixture"))
        return made[layers, count]

    return make


def test_packing_is_linear_in_the_layers(mixture, monkeypatch):
    monkeypatch.setattr(packing, "SYNC_BYTES", 64 * KIB)
    models = [ModelFiles(str(mixture(layers, 16)), Options.parse()) for layers in (2, 8)]
    few, many = (calls_in(partial(pack, files)) for files in models)
    assert many < 4 * few


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("flags", "most"),
    [([], 25), (["--weights=q4"], 30), (["--train", "--lora-rank=8", "--max-length=64"], 150)],
    ids=["serving", "q4", "training"],
)
def test_a_plan_spends_little_on_each_expert(flags, most, call, tmp_path, monkeypatch):
    monkeypatch.setattr(usage, "process_bytes", lambda: 300 << 20)  # Earlier tests swell it.

    def calls(count):
        shape = {"num_hidden_layers": 2, "num_experts": count, "dtype": "bfloat16"}
        AutoConfig.for_model("qwen3_moe", **shape).save_pretrained(folder := tmp_path / str(count))
        done, given = [], ["plan", folder, "--hardware", tmp_path / "machine.toml", "--json"]
        spent = calls_in(lambda: done.append(call(*given, *flags)))
        assert len(json.loads(done[0].out)["budgets"]) > 2
        return spent

    (tmp_path / "machine.toml").write_text(MACHINE)
    calls(16)  # Imports and the like.
    assert (calls(512) - calls(256)) / (2 * 256 * 3) < most


def test_a_plan_probes_each_format_once_for_all_its_budgets(call, monkeypatch, tmp_path):
    probed = []

    def note(processor, format, size):
        probed.append(format.name)
        return probe.ComputeRates(1e10, 1e11, size)

    monkeypatch.setattr(probe, "probe_compute", note)
    monkeypatch.setattr(probe, "probe_drive", lambda path: probe.DriveRate(1e9, 4096, 1))
    monkeypatch.setattr(probe, "write_probe_file", lambda path: None)
    monkeypatch.setattr(usage, "process_bytes", lambda: 430 * MIB)
    monkeypatch.setattr(usage, "available_bytes", lambda: 8192 * MIB)
    shape = {"num_hidden_layers": 2, "dtype": "bfloat16"}
    AutoConfig.for_model("llama", **shape).save_pretrained(tmp_path / "model")
    assert "--ram 0.75GiB" in call("plan", tmp_path / "model", "--compression=off").out
    assert probed == ["bf16"]


@pytest.mark.parametrize(("packed", "most"), [(True, 15), (False, 75)], ids=["packed", "in place"])
def test_opening_again_spends_little_on_each_tensor(packed, most, mixture):
    def opening(folder):
        (planner := ModelPlanner.open(folder, Options.parse())).plan()
        planner.files.prepare()

    def calls(count):
        folder = str(mixture(2, count))
        pack(ModelFiles(folder, Options.parse())) if packed else opening(folder)
        return calls_in(partial(opening, folder))

    assert (calls(256) - calls(16)) / (2 * 240 * 3) < most


@pytest.mark.usefixtures("miniature")
def test_the_smallest_budget_counts_what_python_comes_to_hold(mixture, monkeypatch):
    folder = mixture(2, 256)
    signature(mixture(2, 16))  # Imports and the like.
    monkeypatch.setattr(planner, "RESERVE_BYTES", 256 * KIB)
    monkeypatch.setattr(planner, "RESERVED_HANDLE_BYTES", 0, raising=False)
    monkeypatch.setattr(usage, "process_bytes", lambda: tracemalloc.get_traced_memory()[0])

    def run(ram):
        gc.collect()
        tracemalloc.start()
        try:
            with closing(Engine.open(str(folder), Options.parse(ram=ram))) as engine:
                engine.submit(list(range(200)), greedy(2))
                while engine.busy:
                    engine.step()
                return usage.process_bytes() + engine.runner.store.pool.capacity
        finally:
            tracemalloc.stop()

    ram = smallest_budget(run) + 32 * KIB
    assert run(ram) <= ram


@pytest.mark.thorough
def test_the_smallest_budget_holds_for_a_process_with_46_000_tensors(mixture):
    given = "run", mixture(60, 256), "Why is the sky blue? " * 9, "--max-tokens=8"
    for packed in False, True:
        if packed:
            outsize("pack", given[1])
        refusal = outsize(*given, "--ram=1MiB", text=True).stderr
        ram = int(re.search(r"--ram (\d+)MiB", refusal)[1])
        # A child of this large process would inherit its peak, so a small one stands between.
        launcher = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        launcher += "print('', resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
        command = [sys.executable, "-c", launcher, *COMMAND, *given, f"--ram={ram}MiB"]
        assert int(subprocess.check_output(command).split()[-1]) * KIB <= ram * MIB


@pytest.mark.usefixtures("miniature")
@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])
def test_a_packed_expert_is_read_in_one_request(family, save, tmp_path):
    folder, trace = save(tiny.random_model(family)), tmp_path / "trace.json"
    pack(ModelFiles(str(folder), Options.parse()))
    with profiling(trace, 1, print), closing(Engine.open(str(folder), Options.parse())) as engine:
        cache = engine.runner.store.experts
    events = json.loads(trace.read_text())["traceEvents"]
    sizes = [event["args"]["bytes"] for event in events if event["name"] == "read"]
    assert sizes.count(cache.bytes_read // cache.loads) == cache.loads == len(cache.scores)


@pytest.mark.usefixtures("miniature")
def test_a_steps_python_does_not_grow_with_experts_misses_or_streamed_slabs(mixture):
    """A job in Python on an I/O thread would show here too, since this thread has to submit it."""

    def opened(count, ram):
        options = Options.parse(ram=ram, max_model_len=16, speculation="off")
        return closing(Engine.open(str(mixture(4, count)), options))

    def measure(count, spare):
        ram = smallest_budget(lambda ram: opened(count, ram)) + spare
        with opened(count, ram) as engine:
            store = engine.runner.store
            for first in 0, 1:  # The first also makes what is kept for each layer.
                engine.submit(list(range(first, first + 9 + first)), greedy(1))
                prefill = calls_in(engine.step)
            engine.submit([7], greedy(12, ignore_eos=True))
            steps = []
            while engine.busy:
                before = store.experts.misses, store.weights.streamed_bytes
                calls = calls_in(engine.step)
                after = store.experts.misses, store.weights.streamed_bytes
                steps.append((calls, after[0] - before[0], after[1] - before[1]))
        return prefill, *sorted(steps)[len(steps) // 2]

    few, many, resident = measure(16, 0), measure(256, 0), measure(256, 64 * MIB)
    assert min(*few[2:], many[2]) > 0 == max(resident[2:])
    assert many[0] < 1.1 * few[0]
    assert max(few[1], many[1]) <= resident[1] + 10  # The embedding's lookup may be a read.


@pytest.mark.thorough
@pytest.mark.usefixtures("miniature", "fixed_rates")
@pytest.mark.parametrize("lora_rank", [4, None])
def test_a_streamed_step_follows_the_experts_that_it_uses(
    lora_rank, mixture, monkeypatch, tmp_path
):
    """The first step, since in full training the next one gives every expert its update."""
    step, spent = Trainer.step, []

    def counted(*given):
        spent.append(calls_in(lambda: step(*given)))
        raise KeyboardInterrupt

    monkeypatch.setattr(Trainer, "step", counted)
    monkeypatch.setattr(Trainer, "settle", lambda trainer: None)
    for count in 16, 256:
        given = mixture(2, count), ROWS, tmp_path / str(count)
        options = {"batch_size": 1, "lora_rank": lora_rank, "save_steps": 0}
        with pytest.raises(KeyboardInterrupt):
            train(*given, **options, ram=tuning.smallest_budget(*given, **options))
    assert spent[1] < 1.5 * spent[0]


@pytest.mark.usefixtures("miniature", "fixed_rates")
@pytest.mark.parametrize("lora_rank", [4, None])
def test_passing_over_experts_changes_no_bit_and_wastes_no_read(
    lora_rank, mixture, monkeypatch, plans, tmp_path
):
    folder, options = mixture(2, 16), {"batch_size": 2, "max_steps": 3, "lora_rank": lora_rank}
    resident = tuning.signature(train(folder, ROWS, tmp_path / "resident", **options))
    monkeypatch.setattr(training.Search, "_sizes", lambda search, choices: [16])
    options["ram"] = tuning.smallest_budget(folder, ROWS, tmp_path / "none", **options)
    take, late = ring.Ring.take, []

    def noting(self, item):
        late.append(self.upcoming not in (item, None))
        return take(self, item)

    monkeypatch.setattr(ring.Ring, "take", noting)
    assert tuning.signature(train(folder, ROWS, tmp_path / "used", **options)) == resident
    assert (plans[-1].passes, bool(late), any(late)) == (2, True, False)
