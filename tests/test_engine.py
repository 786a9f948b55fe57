"""Scheduling: what each step runs, and what becomes of its pages."""

import pytest
from support.driving import greedy

from outsize.engine.engine import Engine
from outsize.ops.cpu import CpuOps
from outsize.runtime.options import Options


@pytest.fixture
def engine(tiny_folder, miniature):
    engine = Engine.open(str(tiny_folder), Options.parse(ram="600KiB", max_model_len=320))
    yield engine
    engine.close()


def submit(engine, first_token, length, max_tokens, **fields):
    params = greedy(max_tokens, ignore_eos=True, **fields)
    return engine.submit([first_token] + [7] * (length - 1), params)


def finish(engine):
    while engine.busy:
        engine.step()


def test_a_long_prompt_is_read_in_chunks_while_others_decode(engine):
    budget = engine.scheduler.step_tokens
    talker = submit(engine, 3, 2, 100)
    engine.step()
    submit(engine, 4, 200, 1)
    for step in range(1, 200 // budget):
        assert [update.request for update in engine.step()] == [talker]
        assert engine.scheduler.running[1].computed == step * (budget - 1)


def test_choices_share_their_prompts_pages(engine):
    submit(engine, 3, 161, 4, n=5)
    while len(engine.scheduler.running) < 5:
        engine.step()
    assert engine.runner.store.kv.used == 10 + 5


def test_preemption_changes_nothing_but_time(engine):
    together = [submit(engine, first, 40, 200) for first in range(3, 8)]
    finish(engine)
    assert engine.scheduler.preemptions > 0
    for first, request in enumerate(together, 3):
        alone = submit(engine, first, 40, 200)
        finish(engine)
        assert alone.result.outputs == request.result.outputs


@pytest.mark.parametrize("steps", [0, 1, 30], ids=["queued", "in prefill", "in decode"])
def test_cancelling_frees_the_pages_at_once(engine, steps):
    request = submit(engine, 3, 100, 200)
    for _ in range(steps):
        engine.step()
    engine.cancel(request)
    assert request.result.outputs[0].finish_reason == "abort"
    assert not engine.busy
    assert engine.scheduler.cache.held_pages == 0


def test_an_interrupted_step_leaves_no_unfilled_page_to_reuse(engine, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    victim = submit(engine, 3, 50, 5)
    with monkeypatch.context() as patch:
        patch.setattr(CpuOps, "swiglu", interrupt)
        with pytest.raises(KeyboardInterrupt):
            engine.step()
    assert victim.result.outputs[0].finish_reason == "abort"
    again = submit(engine, 3, 50, 5)
    finish(engine)
    assert again.result.num_cached_tokens == 0
    assert len(again.result.outputs[0].token_ids) == 5
