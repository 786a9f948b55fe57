"""Requests that arrive in disorder, and what each gives alone."""

from contextlib import closing
from dataclasses import replace

from outsize import SamplingParams
from outsize.engine.engine import Engine
from outsize.runtime.options import Options
from support import tiny


def random_requests(rng):
    """Prompts that share beginnings, and reach across pages and attention's segments."""
    stems = [rng.choices(range(tiny.VOCAB_SIZE), k=590) for _ in range(2)]
    requests = []
    for length in (
        1,
        16,
        33,
        rng.randrange(500, 590),
        rng.randrange(240, 270),
        *rng.sample(range(40, 200), 2),
    ):
        prompt = rng.choice(stems)[:length] + rng.choices(range(200), k=rng.randrange(3))
        params = SamplingParams(
            n=rng.choice([1, 1, 3]),
            temperature=rng.choice([0, 0.8, 1.5]),
            top_k=rng.choice([0, 20]),
            top_p=rng.choice([1, 0.9]),
            repetition_penalty=rng.choice([1, 1.2]),
            seed=rng.getrandbits(32),
            max_tokens=rng.randrange(1, 28),
            logprobs=3,
            prompt_logprobs=rng.choice([None, None, 1]),
        )
        requests.append((prompt, params))
    return requests


def repetitive(temperature):
    bias = dict.fromkeys([5, 6, 7], 20)
    return [5, 6, 7] * 4, SamplingParams(
        temperature=temperature, logit_bias=bias, seed=0, max_tokens=24, logprobs=1
    )


def outcome(request):
    return replace(request.result, request_id="", num_cached_tokens=0)


def alone(folder, options, prompt, params):
    with closing(
        Engine.open(str(folder), Options.parse(threads=1, speculation="off", **options))
    ) as engine:
        request = engine.submit(prompt, params)
        while engine.busy:
            engine.step()
        return outcome(request)


def jumbled(engine, requests, rng, seen):
    """Requests arrive at random steps of random sizes, among others that are cancelled."""
    engine.step_time.target = rng.choice([None, 1e-3])
    queue, submitted = rng.sample(list(enumerate(requests)), len(requests)), {}
    while queue or engine.busy:
        while queue and rng.random() < 0.6:
            number, (prompt, params) = queue.pop()
            submitted[number] = engine.submit(prompt, params, priority=rng.randint(-1, 1))
        intruder = engine.submit(*rng.choice(requests)) if rng.random() < 0.1 else None
        engine.scheduler.step_tokens = rng.randint(1, engine.runner.plan.step_tokens)
        engine.step()
        seen["batched"] += len(engine.scheduler.running) > 1
        if intruder:
            engine.cancel(intruder)
    engine.scheduler.step_tokens = engine.runner.plan.step_tokens
    for temperature in 0, 0.9:  # Alone and in full steps, so that there is room to draft.
        submitted[len(submitted)] = engine.submit(*repetitive(temperature))
        while engine.busy:
            engine.step()
            seen["drafted"] += engine.runner.draft_is_loaded
    seen["cached"] += sum(request.result.num_cached_tokens for request in submitted.values())
    if engine.runner.plan.kv_groups.state_pages:  # Only luck has left a snapshot where it serves.
        prompt, params = requests[2]
        for _ in range(2):
            again = engine.submit(prompt, replace(params, prompt_logprobs=None))
            while engine.busy:
                engine.step()
        assert again.result.outputs == submitted[2].result.outputs
        seen["cached"] += again.result.num_cached_tokens
    return [outcome(submitted[number]) for number in range(len(submitted))]
