"""Scheduling: what each step runs, and what becomes of its pages."""

import pytest
from support.driving import greedy

from outsize.engine.engine import Engine
from outsize.engine.step_time import StepTimeModel
from outsize.ops.eager import EagerOps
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
    assert engine.runner.store.kv.used == 10 + 1 + 5  # They copy the last, part-full page.


def test_preemption_changes_nothing_but_time(engine):
    together = [submit(engine, first, 100, 60) for first in range(3, 8)]
    finish(engine)
    assert engine.scheduler.preemptions > 0
    for first, request in enumerate(together, 3):
        alone = submit(engine, first, 100, 60)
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
        patch.setattr(EagerOps, "swiglu", interrupt)
        with pytest.raises(KeyboardInterrupt):
            engine.step()
    assert victim.result.outputs[0].finish_reason == "abort"
    again = submit(engine, 3, 50, 5)
    finish(engine)
    assert again.result.num_cached_tokens == 0
    assert len(again.result.outputs[0].token_ids) == 5


@pytest.fixture
def paced(tiny_folder, monkeypatch):
    """By its clock a token takes 10 ms, and the target is 200 ms."""
    monkeypatch.setattr(StepTimeModel, "observe", lambda *arguments: None)
    engine = Engine.open(str(tiny_folder), Options.parse())
    engine.step_time.target, engine.step_time.token_seconds = 0.2, 0.01
    yield engine
    engine.close()


def test_prefill_keeps_to_the_target_and_lets_short_prompts_pass(paced):
    talker = submit(paced, 3, 2, 100)
    paced.step()
    long = submit(paced, 4, 600, 1)
    for _ in range(3):
        assert [update.request for update in paced.step()] == [talker]
    assert 45 <= paced.scheduler.running[1].computed <= 57
    short = submit(paced, 5, 10, 1)
    for _ in range(2):
        paced.step()
    assert short.result.finished
    for first in range(6, 100):  # Nor does a crowd of them starve the long one.
        submit(paced, first, 19, 1)
        paced.step()
    assert long.result.finished


def test_pace_learns_what_tokens_and_context_cost():
    def chunks(pass_seconds):
        step_time, start, times = StepTimeModel(0.3), 0, []
        for spans in [(5, 6)], [(0, 32)]:
            step_time.observe(spans, max(pass_seconds, 0.01 * (spans[0][1] - spans[0][0])), 1e-9)
        while start < 4000:
            count = max(
                1, step_time.chunk(start, 512, step_time.allowance(step_time.cost(50, 51)), 1)
            )
            attending = 2e-6 * count * (start + count / 2)
            times.append(max(pass_seconds, 0.01 * (count + 1)) + attending)
            step_time.observe([(50, 51), (start, start + count)], times[-1], attending)
            start += count
        return times

    assert 0.22 < min(chunks(0.06)[:-1]) < max(chunks(0.06)) < 0.4
    assert len(chunks(3)) < 20  # A streamed pass is filled with tokens.


def test_priority_goes_first_but_waiting_catches_up(engine):
    def order(*requests):
        for request in requests:
            engine.add(request)
        ended = []
        while engine.busy:
            ended += [update.request for update in engine.step() if update.output.finished()]
        return [requests.index(request) for request in ended]

    def request(first, priority, waited=0):
        params = greedy(3, ignore_eos=True)
        prepared = engine.input_processor.prepare([first] + [7] * 300, params, priority=priority)
        prepared.arrival -= waited
        return prepared

    assert order(request(3, 1), request(4, 0), request(5, -1)) == [2, 1, 0]
    assert order(request(6, -1), request(8, 5, waited=100)) == [1, 0]


def test_a_higher_priority_takes_the_pages_of_a_lower(engine):
    slow = submit(engine, 3, 300, 15)
    engine.step()
    urgent = engine.submit([4] * 300, greedy(1), priority=-1)
    while not urgent.result.finished:
        engine.step()
    assert slow.result.outputs[0].token_ids == []
    finish(engine)
    assert len(slow.result.outputs[0].token_ids) == 15


def test_a_prompts_scores_are_whole_before_any_choice_replies(paced):
    submit(paced, 3, 300, 1)
    finish(paced)
    request = submit(paced, 3, 300, 1, n=3, prompt_logprobs=0)
    while not paced.step():
        pass
    assert len(request.result.prompt_logprobs) == 300


def test_a_request_with_many_choices_takes_turns_beside_another_stream(paced):
    alone = submit(paced, 4, 20, 20, n=50, seed=0)
    finish(paced)
    talker = submit(paced, 3, 2, 200)
    paced.step()
    crowd = submit(paced, 4, 20, 20, n=50, seed=0)
    while not crowd.result.finished:
        # First tokens all come from the prompt's one row of logits.
        requests = [update.request for update in paced.step() if update.length > 1]
        assert requests.count(talker) == 1
        assert requests.count(crowd) <= 20 + 5  # Its streams, and then newly forked ones.
    assert crowd.result.outputs == alone.result.outputs


def test_a_newcomer_passes_a_group_of_many_prompts(paced):
    first = submit(paced, 3, 40, 1)
    for token in range(4, 60):
        paced.add(paced.input_processor.prepare_like(first, [token] * 40, None, seed=token))
    paced.step()
    newcomer = submit(paced, 99, 60, 1)
    for _ in range(4):
        paced.step()
    assert newcomer.result.finished
    assert len(paced.scheduler.waiting) > 30
