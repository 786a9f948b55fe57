"""What `/metrics` reports. docs/serving.md lists the names."""

import time
from collections.abc import Iterator
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from outsize.engine.engine import Engine
from outsize.engine.group import EngineGroup
from outsize.engine.request import Request

_Family = type[GaugeMetricFamily | CounterMetricFamily]
_SECONDS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 1, 2, 5, 10, 20, 60, 180, 600)


class ServerMetrics(Collector):
    """Prometheus metrics. The engine's own counters are read as they stand, from another thread."""

    def __init__(self, group: EngineGroup) -> None:
        self.registry = registry = CollectorRegistry()
        self._group = group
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
        """Each is the sum over the models. They share one folder of prompts."""
        families: dict[str, Metric] = {}
        for family in (each for engine in self._group.members for each in self._of(engine)):
            if (known := families.setdefault(family.name, family)) is not family:
                for place, (a, b) in enumerate(zip(known.samples, family.samples, strict=False)):
                    is_shared = a.name == "outsize_disk_bytes" and a.labels["content"] == "kv"
                    value = max(a.value, b.value) if is_shared else a.value + b.value
                    known.samples[place] = a._replace(value=value)
                known.samples += family.samples[len(known.samples) :]
        return iter(families.values())

    def _of(self, engine: Engine) -> Iterator[Metric]:
        scheduler, store = engine.scheduler, engine.runner.store
        cache, disk, kv, adapters = scheduler.cache, store.kv_store.disk, store.kv, store.adapters
        held, idle = cache.held_pages, cache.idle_bytes // kv.layout.page_bytes
        running = len(scheduler.running)
        waiting = len(scheduler.sequences) - running
        yield _gauge("sequences", "In the engine.", "state", running=running, waiting=waiting)
        free = kv.count - kv.used
        yield _gauge("kv_pages", "In memory.", "state", held=held, idle=idle, free=free)
        weights = sum(each.size for each in store.in_use)
        in_ram = {"kv": kv.size, "adapters": adapters.size, "activations": store.workspace.size}
        yield _gauge("ram_bytes", "What the Store holds.", "content", weights=weights, **in_ram)
        plan = engine.runner.plan
        weights = plan.weights + (plan.cpu.weights if plan.cpu else 0)
        on_disk = {"weights": weights, "kv": disk.size if disk else 0}
        yield _gauge("disk_bytes", "What the cache folder holds.", "content", **on_disk)
        experts, files = store.experts, {"kv": disk, "spilled_kv": store.spilled}
        reads = {name: file.read_bytes if file else 0 for name, file in files.items()}
        weights = store.weights.read_bytes + experts.bytes_read
        yield _counter("disk_read_bytes", "While serving.", "content", weights=weights, **reads)
        writes = {name: file.written_bytes if file else 0 for name, file in files.items()}
        yield _counter("disk_written_bytes", "While serving.", "content", **writes)
        sources = {name: cache.prompt_tokens[name] for name in ("ram", "disk", "replica")}
        sources["computed"] = cache.prompt_tokens["asked"] - sum(sources.values())
        yield _counter("prompt_tokens", "By where their KV came from.", "tier", **sources)
        uses = {"ram": adapters.hits, "disk": adapters.loads}
        yield _counter("adapter_uses", "By where the adapter was.", "tier", **uses)
        uses = {"ram": experts.hits, "foreseen": experts.prefetched, "disk": experts.misses}
        yield _counter("expert_uses", "By where the expert was.", "tier", **uses)
        if images := engine.images:
            uses = {"ram": images.reused, "computed": images.encoded}
            yield _counter("images", "By where their embeddings came from.", "tier", **uses)
        drafts = engine.speculator.draft_tokens if engine.speculator else {}
        yield _counter("guessed_tokens", "Draft tokens of speculation.", "outcome", **drafts)
        yield CounterMetricFamily("outsize_preemptions", "For want of room.", scheduler.preemptions)


def _family(kind: _Family, name: str, text: str, label: str, /, **values: int) -> Metric:
    family = kind(f"outsize_{name}", text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


_gauge, _counter = partial(_family, GaugeMetricFamily), partial(_family, CounterMetricFamily)
