"""Several models in one pool."""

import random
import threading
import time
from collections import Counter
from types import SimpleNamespace

import pytest
from support import embedders, images, tiny, vision
from support.driving import smallest_budget
from support.groups import alone, bits, finish, open_group, step, submit
from support.marks import thorough

from outsize import OutsizeError
from outsize.checkpoint.source_file import SourceFile
from outsize.engine import group as group_module
from outsize.engine import group_member
from outsize.errors import DamagedError
from outsize.memory.arena import Arena, resident_bytes
from outsize.memory.pool import fair_shares
from outsize.system.sizes import MIB

pytestmark = pytest.mark.usefixtures("miniature")
PROMPT = [3, 4, 5]


@pytest.fixture(scope="module")
def folders(tiny_folder, tmp_path_factory):
    """A dense model, a mixture with states, one with a window, and an encoder."""
    others = "qwen3_5_moe_text", "gemma3_text"
    saved = [tiny.save(tiny.random_model(x), tmp_path_factory.mktemp("model")) for x in others]
    return [tiny_folder, *saved, embedders.save_with_modules(tmp_path_factory.mktemp("bert"))]


@pytest.fixture
def clock(monkeypatch):
    """The group's time, which stands still unless a test moves it."""
    now = SimpleNamespace(seconds=100.0)
    for module in group_module, group_member:
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: now.seconds))
    return now


def least_ram(folders, **options):
    """What the most demanding of them needs alone."""
    attempts = (lambda ram, x=x: open_group([x], ram=ram, **options) for x in folders)
    return max(map(smallest_budget, attempts))


def test_fair_shares():
    assert fair_shares(100, [10, 200, 200], [1, 1, 0.5]) == [10, 60, 30]
    rng = random.Random(0)
    for _ in range(300):
        wants = [rng.randrange(100) for _ in range(rng.randint(1, 6))]
        shares = fair_shares(
            total := rng.randrange(300), wants, [rng.random() + 0.01 for _ in wants]
        )
        assert all(share <= want for share, want in zip(shares, wants, strict=True))
        assert sum(shares) == min(total, sum(wants))


def test_only_the_touched_memory_of_arenas_is_resident():
    room, before = Arena(64 * MIB), resident_bytes()
    room.tensor()[: 8 * MIB] = 1
    assert 8 * MIB <= resident_bytes() - before <= 10 * MIB


@pytest.mark.parametrize(
    ("seed", "more", "disk"),
    [
        (0, 0, None),
        (1, 400_000, 1),
        *(thorough(n, 50_000 * n, n % 2 or None) for n in range(2, 12)),
    ],
)
def test_crowded_models_each_give_the_bits_that_they_would_alone(folders, seed, more, disk):
    rng, options = random.Random(seed), {"max_model_len": 150, "disk": disk}
    work = [
        [
            (rng.choices(range(3, 60), k=rng.choice([1, 20, 130])), rng.randint(1, 19))
            for _ in "1234567"
        ]
        for _ in folders
    ]
    expected = [alone(folder, own, **options) for folder, own in zip(folders, work, strict=True)]
    with open_group(folders, ram=least_ram(folders, **options) + more, **options) as group:
        engines, requests = list(group.members), {}
        order = [(model, turn) for model in range(len(folders)) for turn in range(7)]
        for model, turn in rng.sample(order, len(order)):
            requests[model, turn] = submit(engines[model], *work[model][turn])
            for _ in range(rng.choice([0, 0, 1, 8])):
                group.busy and step(group)
        finish(group)
        assert [bits(requests[key]) for key in order] == [x for own in expected for x in own]
        assert [engine.scheduler.cache.held_pages for engine in engines] == [0] * len(engines)


def test_a_quiet_model_loses_its_memory_by_degrees(folders, clock):
    with open_group(folders[:1]) as group:
        size = next(iter(group.members)).runner.plan.weights
    with open_group([folders[0]] * 2, ram=size * 6 // 5, max_model_len=64) as group:
        first, second = (engine.runner.store.weights for engine in group.members)
        assert (first.size, second.size) == (size, 0)
        submit(next(iter(group.members)), PROMPT)
        finish(group)
        submit(list(group.members)[1], PROMPT, 50)
        sizes = []
        for _ in range(10):
            step(group)
            sizes.append((first.size, second.size))
            clock.seconds += 1
        assert size > sizes[0][0] > sizes[-1][0] > 0  # In the end it keeps only what is left over.
        assert sizes[0][1] < sizes[-1][1] == size
        assert second.is_resident


def test_busy_models_get_equal_time_and_their_weights_stay_put(folders, clock, monkeypatch):
    with open_group([folders[0]] * 2, ram=1_200_000, max_model_len=200) as group:
        costs = dict(zip(group.members, (1, 3), strict=True))
        for engine, cost in costs.items():

            def timed(own=engine.step, cost=cost):
                clock.seconds += cost
                return own()

            monkeypatch.setattr(engine, "step", timed)
            submit(engine, PROMPT, 150)
        for _ in range(6):
            step(group)
        weights = [engine.runner.store.weights for engine in costs]
        returned = [each.read_bytes - each.streamed_bytes for each in weights]
        assert list(Counter(step(group) for _ in range(12)).values()) in ([9, 3], [3, 9])
        assert [each.read_bytes - each.streamed_bytes for each in weights] == returned
        assert all(each.streamed_bytes for each in weights)


def test_a_pass_starts_before_its_weights_are_back(folders, monkeypatch):
    (expected,), may_arrive, read = (
        alone(folders[0], [(PROMPT,)]),
        threading.Event(),
        SourceFile.read,
    )

    def read_slowly(self, slab, address):
        assert "lm_head" not in slab.name or may_arrive.wait(20)
        read(self, slab, address)

    with open_group([folders[0]] * 2) as group:
        monkeypatch.setattr(SourceFile, "read", read_slowly)
        engine = list(group.members)[1]
        logits = engine.runner.executor.logits
        monkeypatch.setattr(
            engine.runner.executor, "logits", lambda *given: may_arrive.set() or logits(*given)
        )
        request = submit(engine, PROMPT)
        finish(group)
        assert bits(request) == expected
        assert engine.runner.store.weights.arrangement is not None


def test_experts_that_nobody_chooses_come_back_too(folders, save):
    mixture = save(tiny.random_model("mixtral", num_local_experts=32, num_experts_per_tok=1))
    with open_group([folders[0], mixture], speculation="off") as group:
        _, engine = group.members
        for _ in range(20):
            submit(engine, [1], 1)
            finish(group)
            time.sleep(0.01)
        assert engine.runner.store.experts.is_whole


def test_a_slab_that_does_not_come_back_is_never_used(folders, monkeypatch):
    read = SourceFile.read

    def read_badly(self, slab, address):
        if "layers.1.mlp" in slab.name:
            raise DamagedError("The drive has failed.")
        read(self, slab, address)

    with open_group([folders[0]] * 2) as group:
        monkeypatch.setattr(SourceFile, "read", read_badly)
        for _ in range(2):
            submit(engine := list(group.members)[1], PROMPT)
            with pytest.raises(DamagedError):
                finish(group)
        monkeypatch.setattr(SourceFile, "read", read)
        request = submit(engine, PROMPT)
        finish(group)
        assert [bits(request)] == alone(folders[0], [(PROMPT,)])


def test_memory_is_not_taken_from_a_context_that_was_promised(folders):
    options = {"max_model_len": 600, "disk": 1}
    with open_group(
        folders[:1], ram=least_ram(folders[:1], **options) + 50_000, **options
    ) as group:
        capacity, request = group.pool.capacity, submit(*group.members, [5] * 590)
        group.take(20_000)
        with pytest.raises(OutsizeError, match="short of the memory for its context"):
            group.take(200_000)
        assert group.pool.capacity == capacity - 20_000
        finish(group)
        assert len(request.result.outputs[0].token_ids) == 6


def test_the_ring_of_idle_spilled_pages_is_given_up(folders):
    options = {"max_model_len": 600}
    with open_group([folders[0]] * 2, ram=least_ram(folders[:1], **options), **options) as group:
        for engine in group.members:
            request = submit(engine, [5] * 590)
            finish(group)
            assert engine.runner.store.spilled.used
        assert [bits(request)] == alone(folders[0], [([5] * 590,)])


def test_images_and_drafts_beside_another_model(folders, tmp_path):
    vision.tiny_vlm(folder := tmp_path / "sighted", "qwen3_5")
    chat = [images.asking(vision.picture(90, 60), "What is it?")]
    with open_group([folder]) as group:
        expected = images.submit(*group.members, chat)
        finish(group)
    parse = group_module.Options.parse
    models = [(folder, {}), (folders[0], {"draft": folders[0]})]
    given = [(str(x), parse(ram=3_000_000, max_model_len=400, **own)) for x, own in models]
    sighted, drafted = (group := group_module.EngineGroup.open(given)).members
    requests = [submit(drafted, [n] * 300, 20) for n in range(3, 12)]
    for _ in range(9):
        step(group)
    request = images.submit(sighted, chat)
    finish(group)
    group.close()
    assert bits(request) == bits(expected)
    assert list(map(bits, requests)) == alone(folders[0], [([n] * 300, 20) for n in range(3, 12)])
