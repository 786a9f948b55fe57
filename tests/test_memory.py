"""The pool, the planner, and what the machine has free."""

import os
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
from support import tiny
from support.driving import greedy, ids, signature
from transformers import LlamaConfig

from outsize import LLM, OutsizeError, _native
from outsize.engine.engine import Engine
from outsize.formats.layouts import BF16, F16
from outsize.memory import usage
from outsize.memory.arena import Arena, footprint
from outsize.memory.drive import ReadPattern, open_reader
from outsize.memory.pin_order import scan_order
from outsize.memory.weight import Weight
from outsize.models.families import build_model, read_config
from outsize.planning.needs import Needs
from outsize.planning.plan import Budget
from outsize.planning.planner import make_plan
from outsize.runtime.options import Options
from outsize.system.sizes import GIB, KIB, MIB, parse_size


@pytest.fixture(scope="module")
def large():
    """Llama 2 7B, without its values."""
    config = read_config(LlamaConfig(max_position_embeddings=4096).to_dict())
    return build_model(config, lambda *what: Weight.lay_out(*what, BF16, "original"))


def plan_for(model, ram, max_model_len=None):
    return make_plan(Needs.of(model, F16), Budget(ram, 350 * MIB, 8, max_model_len))


def test_every_plan_adds_up_and_nothing_streams_that_would_fit(large):
    rng = random.Random(0)
    for ram in [int(GIB * 2 ** rng.uniform(-0.5, 5)) for _ in range(40)]:
        plan = plan_for(large, ram)
        kv = plan.kv_pages * plan.kv_page
        assert plan.process + plan.workspace + plan.ring + kv <= ram
        assert plan.kv_pages * 16 >= plan.max_model_len >= 256
        idle = ram - plan.process - plan.pinned
        assert (plan.ring <= idle < plan.ring + 32 * MIB) if plan.streamed else idle >= 0
    assert plan_for(large, plan.process + plan.weights + 20 * MIB).streamed == 0


@pytest.mark.parametrize("max_model_len", [None, 4096])
def test_a_refusal_names_the_smallest_budget(large, max_model_len):
    with pytest.raises(OutsizeError, match="--ram is 400 MiB") as refusal:
        plan_for(large, 400 * MIB, max_model_len)
    smallest = parse_size(re.search(r"--ram (\d+MiB)", str(refusal.value))[1], "")
    assert plan_for(large, smallest, max_model_len).max_model_len >= (max_model_len or 256)
    with pytest.raises(OutsizeError):
        plan_for(large, smallest - 16 * MIB, max_model_len)


@pytest.mark.parametrize("share", [0.1, 0.5, 0.9])
def test_every_block_has_about_the_same_share_pinned(large, share):
    order = Needs.of(large, F16).pins
    pinned = set(order.slabs[: order.divide(int(share * order.scanned_bytes), 0)[0]])
    for layer in range(32):
        slabs = [slab for slab in scan_order(large.weights) if f".{layer}." in slab.name]
        assert sum(slab in pinned for slab in slabs) / len(slabs) == pytest.approx(share, abs=0.06)


@pytest.mark.thorough
@pytest.mark.usefixtures("miniature")
def test_growing_kv_unpins_weights_and_freed_kv_pins_them_again(tiny_folder):
    with closing(Engine.open(str(tiny_folder), Options.parse(ram="700KiB"))) as engine:
        store, pinned = engine.runner.store, []
        for max_tokens in 2, 600, 2:
            engine.submit([max_tokens % 7], greedy(max_tokens, ignore_eos=True))
            least = store.pool.capacity
            while engine.busy:
                engine.step()
                least = min(least, store.weights.pinned_bytes)
                held = footprint(store.weights.pinned_bytes) + store.kv.size + store.workspace.size
                assert held + engine.runner.plan.ring <= store.pool.capacity
            pinned.append(least)
    assert pinned[1] < pinned[0] - 250 * KIB
    assert pinned[2] > pinned[0] - 60 * KIB


@pytest.mark.usefixtures("miniature")
def test_a_pass_reads_only_what_is_not_pinned(tiny_folder):
    with closing(Engine.open(str(tiny_folder), Options.parse(ram="700KiB"))) as engine:
        engine.submit([3], greedy(10, ignore_eos=True))
        while engine.busy:
            engine.step()
        assert engine.runner.store.weights.streamed_bytes == 10 * engine.runner.plan.streamed > 0


@pytest.mark.usefixtures("miniature")
def test_a_folder_in_memory_is_no_disk_tier(tiny_folder, monkeypatch):
    monkeypatch.setattr(_native, "is_memory_backed", lambda path: True)
    assert signature(tiny_folder)
    with pytest.raises(OutsizeError, match="tmpfs"):
        LLM(tiny_folder, ram="700KiB")


def test_close_gives_the_memory_back(save):
    folder = save(tiny.random_model(hidden_size=768, intermediate_size=4096))
    llm = LLM(folder)
    llm.generate(ids(range(200)))
    held = psutil.Process().memory_info().rss
    llm.close()
    freed = held - psutil.Process().memory_info().rss
    assert freed > (folder / "model.safetensors").stat().st_size
    with pytest.raises(OutsizeError, match="closed"):
        llm.generate("Hi")


@pytest.mark.parametrize("direct", [True, False])
def test_the_reader(tmp_path, direct):
    (path := tmp_path / "file").write_bytes(data := os.urandom(MIB))
    reader, buffer = open_reader(path, ReadPattern(8192, 3), direct), Arena(MIB)
    reader.read(buffer.address, 25 * 4096, 4096)
    assert buffer.view(25 * 4096) == data[4096 : 26 * 4096]
    with pytest.raises(OSError, match="No data"):
        reader.read(buffer.address, 8192, MIB - 4096)


V2 = {"memory.max": 1000, "memory.current": 900, "memory.stat": "anon 7\ninactive_file 300"}
V1 = {
    "memory.limit_in_bytes": 1000,
    "memory.usage_in_bytes": 900,
    "memory.stat": "total_active_file 100\ntotal_inactive_file 200",
}


@pytest.mark.parametrize(
    ("membership", "groups", "expected"),
    [
        ("0::/", {"": V2}, [400]),
        ("0::/a/b", {"a/b": V2 | {"memory.max": "max"}, "a": V2}, [400]),
        ("0::/not/mounted", {"": V2}, [400]),
        ("5:cpu:/a\n4:memory:/a", {"memory/a": V1}, [400]),
        ("0::/", {}, []),
    ],
    ids=["v2", "parent", "container", "v1", "none"],
)
def test_a_containers_limit_counts_page_cache_as_free(tmp_path, membership, groups, expected):
    files = {f"sys/fs/cgroup/{g}/{n}": v for g, group in groups.items() for n, v in group.items()}
    for name, value in {"proc/self/cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    assert usage.cgroup_headrooms(tmp_path) == expected


@pytest.mark.parametrize("ram", [None, "1TiB"])
def test_the_budget_stays_within_the_container(tiny_folder, monkeypatch, ram):
    monkeypatch.setattr(usage, "cgroup_headrooms", lambda root: [GIB])
    monkeypatch.setattr(usage, "process_bytes", lambda: 200 * MIB)
    with closing(Engine.open(str(tiny_folder), Options.parse(ram=ram))) as engine:
        assert engine.runner.plan.ram == int(0.85 * (GIB + 200 * MIB))


@pytest.mark.parametrize(
    ("text", "size"),
    [("1.5GiB", 1.5 * GIB), ("800MB", 8e8), (" 2 g ", 2 * GIB), ("512mib", 512 * MIB), (99, 99)],
)
def test_sizes(text, size):
    assert parse_size(text, "--ram") == size


@pytest.mark.usefixtures("miniature")
def test_two_llms_keep_budgets_of_their_own_in_two_threads(tiny_folder):
    def reply(ram):
        with LLM(tiny_folder, ram=ram) as llm:
            together.wait()
            return llm.generate(ids(range(9)), greedy(8, logprobs=1))[0].outputs

    together = threading.Barrier(2, timeout=60)
    with ThreadPoolExecutor(2) as threads:
        streamed, resident = threads.map(reply, ["700KiB", "8MiB"])
    assert streamed == resident
