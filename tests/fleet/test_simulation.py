"""`outsize plan --fleet`."""

import itertools
import json
import random
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import tiny
from support.driving import greedy

from outsize.engine.engine import Engine
from outsize.engine.step_time import StepTimeModel
from outsize.fleet import simulated_replica
from outsize.fleet.mixes import cheapest_mix
from outsize.fleet.simulated_replica import StepCosts
from outsize.fleet.simulation import Limits, Simulation
from outsize.measuring.traces import Arrival
from outsize.memory.kv import KVGroups
from outsize.runtime.options import Options

EXAMPLE = Path(__file__).parents[2] / "examples/fleet.toml"
LIMITS = Limits(0.25, 256)


def costs(pages=1000, **others):
    """A pass takes 20 ms, and a token 1 ms."""
    plan = {"kv_groups": KVGroups(), "kv_pages": pages, "spill": None, "cpu": None, "experts": 0}
    plan |= {"cached_experts": 0, "step_tokens": 512, "max_model_len": 16 * pages}
    return StepCosts(
        SimpleNamespace(**plan | others), lambda step: {"": max(0.02, step.rows / 1000)}
    )


def arrivals(count, rate, seed=0):
    rng = random.Random(seed)
    times = itertools.accumulate(rng.expovariate(rate) for _ in range(count))
    return [Arrival(now, rng.randint(1, 300), rng.randint(1, 80)) for now in times]


def test_a_request_alone():
    (timing,) = Simulation([costs()], LIMITS).run([Arrival(5, 600, 11)])
    assert (timing.ttft, timing.tpot) == pytest.approx((0.6, 0.02))


@pytest.mark.parametrize("pages", [1000, 40])
def test_runs_of_steps_end_as_single_steps_would(pages, monkeypatch):
    def run():
        simulation = Simulation([costs(pages)] * 2, LIMITS)
        timings = simulation.run(arrivals(200, 6))
        preemptions = sum(each.scheduler.preemptions for each in simulation.replicas)
        return [x for each in timings for x in (each.first, each.last)], preemptions

    at_once, preemptions = run()
    monkeypatch.setattr(simulated_replica.SimulatedReplica, "_equal_steps", lambda *_: 1)
    assert at_once == pytest.approx(run()[0], abs=0.03)
    assert bool(preemptions) == (pages == 40)


def test_it_takes_the_steps_of_a_real_engine(save, monkeypatch):
    steps = []
    monkeypatch.setattr(StepTimeModel, "observe", lambda model, spans, *_: steps.append(spans))
    monkeypatch.setattr(simulated_replica.SimulatedReplica, "_equal_steps", lambda *_: 1)
    trace = [
        Arrival(0, 5, 3),
        *(each._replace(seconds=1e-6 * n) for n, each in enumerate(arrivals(9, 1), 1)),
    ]
    with closing(
        Engine.open(str(save(tiny.random_model())), Options.parse(speculation="off"))
    ) as engine:
        engine.step_time.target = LIMITS.target_tpot
        for n, each in enumerate(trace):
            engine.submit([n] * each.prompt_tokens, greedy(each.reply_tokens, ignore_eos=True))
            _ = n or engine.step()
        while engine.busy:
            engine.step()
        real, steps[:] = list(steps), []
    Simulation([costs()], LIMITS).run(trace)
    assert steps[3:] == real


def test_requests_that_no_replica_can_take():
    trace = [Arrival(0, 700, 2), Arrival(0, 5000, 2), *[Arrival(1, 9, 9)] * 5]
    errors = [x.error for x in Simulation([costs(20), costs(50)], Limits(0.25, 2)).run(trace)]
    assert [bool(each) for each in errors] == [False, True, False, False, False, False, True]


def test_the_cheapest_mix_is_that_of_trying_all():
    rng = random.Random(0)
    for _ in range(100):
        most, prices, rates = (
            [draw(1, 5) for _ in range(3)] for draw in (rng.randint, rng.uniform, rng.uniform)
        )
        need, rough = rng.uniform(1, 35), [rate * rng.uniform(0.7, 1.3) for rate in rates]

        def total(counts, of):
            return sum(count * each for count, each in zip(counts, of, strict=True))

        def meets(counts, rates=rates, need=need):
            return total(counts, rates) >= need

        able = filter(meets, itertools.product(*(range(n + 1) for n in most)))
        least = min((total(each, prices) for each in able), default=None)
        mix = cheapest_mix(most, prices, rough, meets)
        assert (mix is None) == (least is None)
        if mix:
            assert meets(mix.counts)
            assert total(mix.counts, prices) <= least * (1.0001 if mix.is_cheapest else 1.15)
    assert (
        cheapest_mix([300] * 3, [1, 2, 3], [1] * 3, lambda counts: sum(counts) > 99).counts[0] < 110
    )


@pytest.fixture
def plan(call, tmp_path):
    config = {
        "model_type": "llama",
        "num_hidden_layers": 16,
        "hidden_size": 2048,
        "max_position_embeddings": 8192,
    }
    (model := tmp_path / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    rows = [f"{x.seconds},{4 * x.prompt_tokens},{x.reply_tokens}" for x in arrivals(120, 2)]
    (trace := tmp_path / "trace.csv").write_text(
        "\n".join(["time,prompt_tokens,output_tokens", *rows])
    )
    return lambda fleet, *options: call("plan", model, "--fleet", fleet, "--trace", trace, *options)


def test_the_example(plan, tmp_path):
    result = plan(EXAMPLE, "--rate=1,60", "--ttft=300ms", "--json", "--plot", tmp_path / "plot.svg")
    quiet, busy = json.loads(result.out)["runs"]
    assert quiet["ttft"]["p90"] <= busy["ttft"]["p90"]
    millions = (quiet["prompt_tokens"] + quiet["reply_tokens"]) / 1e6
    hours = quiet["seconds"] / 3600
    assert quiet["cost_per_million_tokens"] == pytest.approx(8 * hours / millions)
    assert 1.36 < quiet["kwh_per_million_tokens"] * millions / hours < 1.5  # They mostly idle.
    assert quiet["cheapest"] == {"counts": [1, 0], "is_cheapest": True, "price_per_hour": 1.1}
    assert busy["cheapest"]["counts"][0] > 1
    assert (tmp_path / "plot.svg").read_text().count("<path") >= 4
    assert "1 x GPU server, at 1.10 an hour" in plan(EXAMPLE, "--ttft=300ms").out


@pytest.mark.parametrize(
    ("old", "new", "options", "message"),
    [
        ("[[machine]]", "[[rank]]", [], "has no [[machine]] tables"),
        ("count = 4", "count = 0", [], "count must be a whole number from 1"),
        ("watts = 550", "watts = 5", [], "idle_watts needs `watts` too"),
        ("1.10", '"a lot"', [], "price_per_hour must be a finite number"),
        ('"250GiB"', '"100MiB"', [], "CPU server: "),
        ("", "", ["--batch=4"], "--batch cannot go with --fleet"),
    ],
)
def test_faults(old, new, options, message, plan, tmp_path):
    (fleet := tmp_path / "fleet.toml").write_text(EXAMPLE.read_text().replace(old, new))
    assert message in plan(fleet, *options).err
