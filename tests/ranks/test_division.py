"""How a model is divided, and what `outsize plan --cluster` predicts."""

import json
import random

import pytest
from transformers import AutoConfig

from outsize import OutsizeError
from outsize.planning.cluster import deal
from outsize.planning.hardware import read_cluster

SHAPE = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 12}


def rank(ram="16GiB", speed=1, count=1):
    rates = {"memory_gb_s": 50, "fp32_gflops": 900, "int8_gops": 3000}
    lines = [f"{name} = {speed * rate}" for name, rate in rates.items()]
    lines += [f'ram = "{ram}"', 'disk = "1TiB"', "cores = 8", f"count = {count}"]
    return "\n".join(["[[rank]]", *lines, "drive_read_gb_s = 2", "drive_write_gb_s = 2", ""])


def link(rate=10, latency=5):
    return f"link_gb_s = {rate}\nlink_latency_us = {latency}\n"


@pytest.fixture
def plan(call, tmp_path):
    def run(cluster, *given, family="llama"):
        AutoConfig.for_model(family, dtype="bfloat16", **SHAPE).save_pretrained(tmp_path / "model")
        (tmp_path / "cluster.toml").write_text(cluster)
        done = call("plan", tmp_path / "model", "--cluster", tmp_path / "cluster.toml", *given)
        assert not done.code, done.err
        return json.loads(done.out) if "--json" in given else done.out

    return run


def test_shares_follow_speed_until_memory_runs_out(plan):
    fast, slow = plan(link() + rank(speed=3) + rank(), "--json")["modes"]["tensor"]["bytes"]
    assert fast / slow == pytest.approx(3, 0.05)
    modes = plan(link() + rank("3GiB", speed=3) + rank(), "--json")["modes"]
    assert len(set(modes.pop("context")["bytes"])) == 1  # Each of its ranks holds everything.
    assert all(mode["bytes"][0] < 2.5 * 2**30 < mode["bytes"][1] for mode in modes.values())


def test_the_link_decides_the_mode(plan):
    assert plan(link() + rank(count=2), "--json")["fastest"] == "tensor"
    assert plan(link(0.1, 500) + rank(count=2), "--json")["fastest"] == "pipeline"
    assert "has no experts" in plan(link() + rank(count=2))
    assert "expert" in plan(link() + rank("64GiB", count=2), "--json", family="mixtral")["modes"]


def test_training_gains_from_ranks_and_loses_to_a_slow_link(plan):
    given = "--train", "--json", "--lora-rank=8", "--max-length=64"
    two, four, slow = (
        plan(each, *given)["tokens_per_second"]
        for each in (link() + rank(count=2), link() + rank(count=4), link(0.01) + rank(count=2))
    )
    assert slow < 0.8 * two
    assert 1.5 * two < four < 2 * two


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (link(), "no \\[\\[rank"),
        (link() + rank(), "from 2 to 32 ranks, not 1"),
        (rank(count=2), "needs link_gb_s"),
        (link() + rank(count=10**9), "count must be"),
        (rank(count=2) + link(), "'link_gb_s' is not one of"),
    ],
)
def test_a_bad_cluster_file_says_why(text, cause, tmp_path):
    (tmp_path / "cluster.toml").write_text(text)
    with pytest.raises(OutsizeError, match=cause):
        read_cluster(tmp_path / "cluster.toml")


@pytest.mark.parametrize("seed", range(20))
def test_dealing_is_whole_and_balanced(seed):
    rng = random.Random(seed)
    loads = [rng.paretovariate(2) for _ in range(rng.randrange(40))]
    shares = [rng.randint(1, 4) for _ in range(rng.randint(1, 5))]
    hands = deal(loads, shares)
    assert sorted(thing for hand in hands for thing in hand) == list(range(len(loads)))
    for hand, share in zip(hands, shares, strict=True):
        ideal, spare = sum(loads) / sum(shares), max(loads, default=0) / min(shares)
        assert sum(loads[thing] for thing in hand) / share <= ideal + spare
    for hand, share in zip(deal(loads, shares, even=True), shares, strict=True):
        assert abs(len(hand) - len(loads) * share / sum(shares)) <= 1
