"""The choice of a replica, and of how many there should be."""

import json
import random
from collections import Counter
from types import SimpleNamespace

from outsize.fleet.prompts import routed
from outsize.fleet.routing import ReplicaFacts, RoutedRequest, Router
from outsize.fleet.scaling import Load, Policy, wanted_replicas
from outsize.server.response_store import StoredTurn


def router_of(*changes):
    usual = ReplicaFacts("", 1e-3, 0.01, pages="alike", cache_tokens=1 << 16)
    (router := Router()).update(usual._replace(id=str(n), **own) for n, own in enumerate(changes))
    return router


def chat(*texts, **fields):
    return routed({"messages": [{"role": "user", "content": x} for x in texts], **fields}, ())


def words(seed, count=200):
    return " ".join(random.Random(seed).choices(["one", "two", "six"], k=count))


def served(router, request):
    router.update(sorted(each.facts for each in router._replicas.values()))  # As an ingress does.
    chosen = router.assign(request).id
    router.release(request)
    return chosen


def test_a_conversation_stays_with_its_prefix_until_the_wait_is_longer():
    router = router_of({}, {}, {})
    homes = [served(router, chat(words(n))) for n in range(3)]
    assert sorted(homes) == ["0", "1", "2"]
    assert [served(router, chat(words(n), "more")) for n in (2, 0, 1)] == [
        homes[n] for n in (2, 0, 1)
    ]
    crowd = [chat(words(0), str(n)) for n in range(8)]
    chosen = [(router.assign(each).id, router.holder(each)) for each in crowd]
    assert chosen[0] == (homes[0], None)
    assert next(holder.id for own, holder in chosen if own != homes[0]) == homes[0]


def test_work_is_shared_by_speed_but_not_by_noisy_timings():
    def shares(*changes):
        router = router_of(*changes)
        return Counter(router.assign(RoutedRequest(500)).id for _ in range(90))

    assert shares({"kind": "fast"}, {"kind": "slow", "token_seconds": 2e-3}) == {"0": 60, "1": 30}
    assert shares({}, {"token_seconds": 2e-3}) == {"0": 45, "1": 45}


def test_wishes():
    router = router_of(
        {"arithmetic": "a", "context": 10, "adapter_seconds": 1},
        {"arithmetic": "b", "context": 10, "adapter_seconds": 1, "loaded": ["tuned"]},
        {"arithmetic": "a", "context": 20, "adapter_seconds": 1, "pages": "other"},
    )
    for _ in range(3):
        assert served(router, RoutedRequest(model="tuned")) == "1"
        assert served(router, RoutedRequest(arithmetic="a", avoided={"0"})) == "2"
        assert served(router, RoutedRequest(arithmetic="b", avoided={"1", "2"})) == "0"
        assert served(router, RoutedRequest(least_context=11)) == "2"
    assert router.assign(RoutedRequest(), pages="other").id == "2"
    assert router.assign(RoutedRequest(), pages="unknown") is None


def test_it_forgets_what_a_cache_cannot_hold():
    router = router_of({"cache_tokens": 256}, {"cache_tokens": 256})
    for n in range(200):
        served(router, chat(words(n)))
    assert all(len(each.blocks) == 8 and not each.streams for each in router._replicas.values())


def test_prompts_of_every_kind():
    first = chat(text := words(0)).blocks
    assert chat(text, "more " * 99).blocks[: len(first)] == first != chat(text, model="b").blocks
    assert routed({"prompt": list(range(100))}, ()).tokens == 100
    assert 500 < chat([{"image_url": {"url": "data:," + "A" * 10**6}}]).tokens < 530
    turn = StoredTurn("id", None, [json.dumps([{"role": "user", "content": text}]).encode()])
    assert routed({"input": "more"}, [turn]).blocks == routed({"input": text}, ()).blocks == first
    for body in None, 3, [], {"model": [], "messages": "\ud800", "prompt": [-(10**30), 0.5]}:
        assert routed(body, ()).blocks in ((), [])


def test_scaling():
    assert wanted_replicas([Load(0.1, 40, 0.2)] * 3, 3) == 6
    assert wanted_replicas([Load(4, 2, 0.2)] * 3, 3) == 4
    assert wanted_replicas([Load(30, 1, 0.2)], 3) == 1, "one long prompt"
    assert wanted_replicas([Load(0.1, 0, 0.6)] * 3, 3) == 3
    assert wanted_replicas([Load(0.1, 0, 0.2)] * 3, 3) == 2
    assert wanted_replicas([Load(0, 0, 0)], 3) == 1
    metrics = {name: {"a": x} for name, x in Load(2, 1, 0.6)._asdict().items()}
    loading = SimpleNamespace(
        aggregated_metrics=metrics, running_replicas=["a", "b"], target_num_replicas=4
    )
    assert Policy(3)(loading) == (4, {})
