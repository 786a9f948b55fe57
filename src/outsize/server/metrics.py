"""What `/metrics` reports. docs/serving.md lists the names."""

import time
from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from outsize.engine.engine import Engine
from outsize.engine.request import Request

_SECONDS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 1, 2, 5, 10, 20, 60, 180, 600)


class ServerMetrics(Collector):
    """Prometheus metrics. The engine's own counters are read as they stand, from another thread."""

    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        self._engine = engine
        self._last_token: dict[Request, dict[int, float]] = {}
        self._first, self._gap, self._whole = (
            Histogram(f"outsize_{name}_seconds", text, buckets=_SECONDS, registry=registry)
            for name, text in (
                ("time_to_first_token", "From arrival to a choice's first token."),
                ("time_per_output_token", "Between a choice's tokens."),
                ("request", "From arrival to the end."),
            )
        )
        self._choices = Counter("outsize_choices", "Ended.", ["reason"], registry=registry)
        self._tokens = Counter("outsize_generated_tokens", "In replies.", registry=registry)
        ProcessCollector(registry=registry)
        registry.register(self)

    def count_token(self, request: Request, choice: int) -> None:
        times, now = self._last_token.setdefault(request, {}), time.monotonic()
        histogram = self._gap if choice in times else self._first
        histogram.observe(now - times.get(choice, request.arrival))
        times[choice] = now
        self._tokens.inc(bool(request.max_tokens))

    def count_finished(self, request: Request) -> None:
        self._last_token.pop(request, None)
        self._whole.observe(time.monotonic() - request.arrival)
        for output in request.result.outputs:
            self._choices.labels("error" if request.error else output.finish_reason).inc()

    def collect(self) -> Iterator[Metric]:
        scheduler, store = self._engine.scheduler, self._engine.runner.store
        cache, disk, kv, adapters = scheduler.cache, store.disk_pages, store.kv, store.adapters
        asked, ram, restored = (cache.prompt_tokens[name] for name in ("asked", "ram", "disk"))
        held, idle = cache.held_pages, cache.idle_bytes // kv.layout.page_bytes
        states = {"running": len(scheduler.running), "waiting": len(scheduler.waiting)}
        yield _gauge("sequences", "In the engine.", "state", states)
        pages = {"held": held, "idle": idle, "free": kv.count - kv.used}
        yield _gauge("kv_pages", "In memory.", "state", pages)
        in_ram = {
            "weights": store.pinned_bytes + store.experts.size + store.lent,
            "kv": kv.size,
            "adapters": adapters.size,
            "activations": store.workspace.size,
        }
        yield _gauge("ram_bytes", "What the Store holds.", "content", in_ram)
        plan = self._engine.runner.plan
        on_disk = {
            "weights": plan.weights + (plan.cpu.weights if plan.cpu else 0),
            "kv": disk.size if disk else 0,
        }
        yield _gauge("disk_bytes", "What the cache folder holds.", "content", on_disk)
        experts, spilled = store.experts, store.spilled
        reads = {
            "weights": store.streamed_bytes + experts.bytes_read,
            "kv": disk.read_bytes if disk else 0,
            "spilled_kv": spilled.read_bytes if spilled else 0,
        }
        yield _counter("disk_read_bytes", "While serving.", "content", reads)
        writes = {
            "kv": disk.written_bytes if disk else 0,
            "spilled_kv": spilled.written_bytes if spilled else 0,
        }
        yield _counter("disk_written_bytes", "While serving.", "content", writes)
        sources = {"ram": ram, "disk": restored, "computed": asked - ram - restored}
        yield _counter("prompt_tokens", "By where their KV came from.", "tier", sources)
        uses = {"ram": adapters.hits, "disk": adapters.loads}
        yield _counter("adapter_uses", "By where the adapter was.", "tier", uses)
        uses = {"ram": experts.hits, "foreseen": experts.foreseen, "disk": experts.misses}
        yield _counter("expert_uses", "By where the expert was.", "tier", uses)
        guesses = self._engine.speculator.guesses if self._engine.speculator else {}
        yield _counter("guessed_tokens", "By speculation.", "outcome", guesses)
        yield CounterMetricFamily("outsize_preemptions", "For want of room.", scheduler.preemptions)


def _gauge(name: str, text: str, label: str, values: Mapping[str, int]) -> Metric:
    return _filled(GaugeMetricFamily(f"outsize_{name}", text, labels=[label]), values)


def _counter(name: str, text: str, label: str, values: Mapping[str, int]) -> Metric:
    return _filled(CounterMetricFamily(f"outsize_{name}", text, labels=[label]), values)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, values: Mapping[str, int]) -> Metric:
    for key, value in values.items():
        family.add_metric([key], value)
    return family
