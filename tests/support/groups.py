"""Ways to drive several engines in one pool."""

from contextlib import closing

from outsize.engine.group import EngineGroup
from outsize.engine.pooled_call import embedding_inputs, vector
from outsize.engine.pooler import PoolingOptions
from outsize.runtime.options import Options
from support.driving import greedy


def open_group(folders, **options):
    return closing(EngineGroup.open([(str(x), Options.parse(**options)) for x in folders]))


def submit(engine, tokens, count=6):
    if not engine.pooler:
        return engine.submit(tokens, greedy(count, ignore_eos=True))
    inputs = embedding_inputs(engine, [tokens], PoolingOptions())
    engine.add(request := next(engine.input_processor.prepare_pooled(inputs)))
    return request


def bits(request):
    if request.pooling:
        return vector(request).tobytes()
    return [(each.token_ids, each.cumulative_logprob) for each in request.result.outputs]


def step(group):
    """Gives the engine whose turn it was, and checks that the budget held."""
    group.step(engine := group.next_engine())
    members = [each for each in group.members.values() if each.in_pool]
    caches = [cache for each in members for cache in each.engine.runner.caches]
    held = sum(each.engine.runner.store.size for each in members) + sum(x.size for x in caches)
    assert held <= group.pool.capacity
    return engine


def finish(group):
    for _ in range(20_000):
        if not group.busy:
            return
        step(group)
    raise AssertionError("the models are in each other's way for ever")


def alone(folder, prompts, **options):
    with open_group([folder], **options) as group:
        requests = [submit(*group.members, *each) for each in prompts]
        finish(group)
        return list(map(bits, requests))
