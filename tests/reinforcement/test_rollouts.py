"""RL samples with the engine. Each of its features is used, and changes no bit."""

from collections import Counter

import pytest
from support import driving, tiny, tuning
from support.rewarding import PROMPTS, STEPS, signature, varied

import outsize
from outsize import _native
from outsize.memory.arena import Arena
from outsize.memory.heap import Heap
from outsize.memory.workspace import Workspace
from outsize.planning.rollouts import RolloutNeeds
from outsize.reinforcement.rollouts import RolloutEngine, TrainerSlabs

pytestmark = pytest.mark.usefixtures("miniature", "fixed_rates")
TWO_STEPS = STEPS | {"max_steps": 2}


@pytest.fixture
def steppers(monkeypatch):
    """Each run's."""
    made, init = [], RolloutEngine.__init__

    def noting(engine, *given):
        init(engine, *given)
        made.append(engine.stepper)

    monkeypatch.setattr(RolloutEngine, "__init__", noting)
    return made


def counting(monkeypatch, owner, name, counts, when=lambda *given: True):
    real = getattr(owner, name)

    def counted(*given):
        counts[name] += bool(when(*given))
        return real(*given)

    monkeypatch.setattr(owner, name, counted)


def run(folder, rows, out, **options):
    """A sampler with older weights than the trainer's would leave a gap."""
    outsize.rl(folder, rows, varied, out, **options)
    assert {step["logprob_gap"] for step in tuning.metrics(out)} == {0}
    return signature(out)


@pytest.mark.parametrize("lora_rank", [None, 3])
def test_with_room_to_spare_recordings_last_and_nothing_is_copied_or_handed_over(
    lora_rank, tiny_folder, monkeypatch, tmp_path
):
    counts, steps, sample = Counter(), [], RolloutEngine.sample

    def noting(engine, *given):
        counts.clear()
        groups = sample(engine, *given)
        steps.append(counts.copy())
        return groups

    for owner, name in (_native, "Program"), (Workspace, "take"), (TrainerSlabs, "fetch_all"):
        counting(monkeypatch, owner, name, counts)
    counting(monkeypatch, Heap, "evict", counts, lambda heap, room: room < heap.total_bytes)
    monkeypatch.setattr(RolloutEngine, "sample", noting)
    monkeypatch.setattr("outsize.engine.speculation.Speculator.propose", lambda *given: {})
    options = STEPS | {"lora_rank": lora_rank}
    run(tiny_folder, [{"prompt": "abc"}, {"prompt": "de"}], tmp_path / "out", **options)
    first, _, last = steps
    assert first["Program"] > 0 == last["Program"]
    assert 4 * last["take"] < first["take"]
    assert not any(step["fetch_all"] or step["evict"] for step in steps)


@pytest.mark.thorough
@pytest.mark.parametrize("lora_rank", [None, 3])
def test_experts_are_cached_in_the_memory_that_the_trainer_hands_over(
    lora_rank, save, steppers, monkeypatch, tmp_path
):
    folder, counts = save(tiny.random_model("olmoe", num_hidden_layers=1)), Counter()
    options = TWO_STEPS | {"lora_rank": lora_rank}
    expected = run(folder, PROMPTS, tmp_path / "ample", **options)
    least = driving.smallest_budget(
        lambda ram: outsize.rl(folder, PROMPTS, varied, tmp_path / "none", ram=ram, **options)
    )
    heaps, init = [], Heap.__init__
    monkeypatch.setattr(Heap, "__init__", lambda *given: heaps.append(given[0]) or init(*given))

    def is_heap(arena, size):
        return size < arena.size and any(heap.buffer is arena for heap in heaps)

    counting(monkeypatch, Arena, "keep_first", counts, is_heap)
    assert run(folder, PROMPTS, tmp_path / "least", ram=least, **options) == expected
    resident, cached = (stepper.runner.store.experts for stepper in steppers)
    assert resident.bytes_read == 0 < min(cached.misses, cached.hits)
    assert counts["keep_first"] > 2  # In each step, and at the end.


def test_a_long_rollout_spills_its_keys_and_values(save, steppers, monkeypatch, tmp_path):
    folder, rows = save(tiny.random_model(num_hidden_layers=4)), [{"prompt": "abcdefg " * 75}]
    options, plan = TWO_STEPS | {"kv_cache": "f32", "num_generations": 2}, RolloutNeeds.plan
    expected = run(folder, rows, tmp_path / "ample", **options)
    # A tiny model's activations would leave it too much room.
    monkeypatch.setattr(
        RolloutNeeds,
        "plan",
        lambda needs, _, pins: plan(needs, needs.heap_sizes(1 << 30)[-1], pins),
    )
    assert run(folder, rows, tmp_path / "least", **options) == expected
    assert steppers[0].runner.store.spilled is None
    assert steppers[1].runner.store.spilled.read_bytes > 0


@pytest.mark.usefixtures("eager")
def test_draft_tokens_are_accepted(tiny_folder, steppers, monkeypatch, tmp_path):
    """A cold model repeats itself, which prompt lookup finds."""
    options = TWO_STEPS | {"temperature": 0.05, "max_completion_length": 40, "lr": 1e-4}
    drafted = run(tiny_folder, PROMPTS, tmp_path / "drafted", **options)
    assert min(steppers[0].speculator.draft_tokens.values()) > 0
    monkeypatch.setattr("outsize.engine.speculation.Speculator.propose", lambda *given: {})
    assert run(tiny_folder, PROMPTS, tmp_path / "plain", **options) == drafted
