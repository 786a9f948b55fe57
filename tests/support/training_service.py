"""Clients of a `TrainingService`, as scripts whose results can be compared to the bit."""

import random
from contextlib import closing

import numpy as np

from outsize.memory.swapper import Reservation
from outsize.runtime.options import Options
from outsize.service.client import AdamParams, AdapterSpec
from outsize.service.datum import Datum
from outsize.service.service import TrainingService, Work
from support import tiny
from support.driving import greedy

SPECS = [
    AdapterSpec(3, seed=1),
    AdapterSpec(20, seed=2, attention=False, head=False),
    AdapterSpec(1, seed=3, mlp=False, alpha=5),
    AdapterSpec(2, seed=4, attention=False, mlp=False),
]
ADAM = AdamParams(1e-2, eps=1e-6, weight_decay=0.1, grad_clip_norm=2)


def opened(folder, memory=None, max_length=None, **options):
    return closing(TrainingService.open(str(folder), Options.parse(**options), memory, max_length))


def arrays(seed, count=3, longest=40):
    """Each sequence's tokens, targets, weights and rows. Every third has several targets a row."""
    rng, found = np.random.default_rng(seed), []
    for number in range(count):
        tokens = rng.integers(tiny.VOCAB_SIZE, size=rng.integers(1, longest))
        rows = np.arange(len(tokens))
        rows = np.sort(rng.choice(rows, 2 * len(rows))) if number % 3 == 2 else rows
        weights = rng.normal(size=len(rows)).astype(np.float32) * (rng.random(len(rows)) < 0.8)
        found.append((tokens, rng.integers(tiny.VOCAB_SIZE, size=len(rows)), weights, rows))
    return found


def batch(seed, count=3, longest=40):
    """Cross-entropy for the even sequences, and the sum of -weight * probability for the odd."""
    return [
        Datum(tokens, targets, (lambda x, w=w: -w * np.exp(x)) if number % 2 else -w, rows)
        for number, (tokens, targets, w, rows) in enumerate(arrays(seed, count, longest))
    ]


def weights(adapter):
    return b"".join(each.tobytes() for each in adapter.rows(adapter.values, adapter.weights))


def train_alone(service, spec, steps=2):
    """All that a client sees: each log-probability, each norm, and its last weights."""
    adapter, seen = service.create(spec), []
    for step in range(steps):
        (scores,) = service.forward_backward([Work(adapter, batch([spec.seed, step]))])
        seen += [*(each.tobytes() for each in scores), service.optim_step(adapter, ADAM)]
    seen.append(weights(adapter))
    service.drop(adapter)
    return seen


def squeeze(service, spare=0):
    """Takes the room of further adapters, which would hold a tiny model whole, from its weights."""
    plan, store = service.engine.runner.plan, service.engine.runner.store
    if not plan.gpu:
        size = store.pool.spare(store.in_use) - plan.workspace - (plan.kv_pages + 1) * plan.kv_page
        store.pool.add_client(Reservation(size - spare), size)
        service.engine.settle()
    assert not store.weights.is_resident


def train_together(service, specs, seed, steps=2, between=lambda: None):
    """The same for several over a streamed base. Sequences are dealt at random into calls."""
    rng, adapters = random.Random(seed), [service.create(spec) for spec in specs]
    squeeze(service)
    seen = {adapter: [] for adapter in adapters}
    for step in range(steps):
        left = {adapter: batch([adapter.spec.seed, step]) for adapter in adapters}
        turns = [adapter for adapter, data in left.items() for _ in data]
        rng.shuffle(turns)
        works, cut = [Work(each, [left[each].pop(0)]) for each in turns], rng.randrange(len(turns))
        for call in works[:cut], works[cut:]:
            for work, (scores,) in zip(call, service.forward_backward(call, between), strict=True):
                seen[work.adapter].append(scores.tobytes())
        for adapter in adapters:
            seen[adapter].append(service.optim_step(adapter, ADAM))
    for adapter in adapters:
        seen[adapter].append(weights(adapter))
        service.drop(adapter)
    return list(seen.values())


class Chats:
    """Keeps an engine busy with prompts of many lengths, which move its weights about."""

    def __init__(self, engine, every=3):
        self.engine, self.requests, self.calls, self._every = engine, [], 0, every

    def submit(self):
        rng = random.Random(len(self.requests))
        prompt = rng.choices(range(tiny.VOCAB_SIZE), k=rng.choice([3, 40, 150]))
        self.requests.append(self.engine.submit(prompt, greedy(3, ignore_eos=True)))

    def __call__(self):
        self.calls += 1
        if self.calls % self._every == 0:
            if not self.engine.busy:
                self.submit()
            self.engine.step()

    def replies(self, count=0):
        while len(self.requests) < count:
            self.submit()
        while self.engine.busy:
            self.engine.step()
        outputs = (request.result.outputs[0] for request in self.requests)
        return [(each.token_ids, each.cumulative_logprob) for each in outputs]
