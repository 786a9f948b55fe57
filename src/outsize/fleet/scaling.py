"""How many replicas the load needs. Ray Serve's controller runs this, and applies the delays."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

MOST_WAITING = 4  # For each replica.


class Load(NamedTuple):
    """A replica's, lately."""

    ttft: float  # The mean time to a first token, counting those that are still awaited.
    waiting: float  # Requests that await theirs.
    fullness: float  # The share that its streams take of its KV pages, or of --target-tpot.


def wanted_replicas(loads: Sequence[Load], target_ttft: float) -> int:
    """It grows by the worst excess, up to double, and shrinks by one. A long prompt on its own is
    slow on any number of replicas, so it takes a queue to count."""
    count, waiting = len(loads), sum(each.waiting for each in loads)
    ttft, fullness = fmean(x.ttft for x in loads), sum(each.fullness for each in loads)
    excess = max(
        waiting / (MOST_WAITING * count), ttft / target_ttft * (waiting > count), fullness / count
    )
    if excess > 1:
        return math.ceil(count * min(2, excess))
    is_quiet = ttft < target_ttft / 2 and waiting < count / 2 and fullness < (count - 1) / 2
    return count - is_quiet


class Policy:
    """Serve's autoscaling policy. Replicas that are still loading are not called off by a load that
    is merely bearable."""

    def __init__(self, target_ttft: float) -> None:
        self._target_ttft = target_ttft

    def __call__(self, context: Any) -> tuple[int, dict[str, Any]]:
        metrics = [(context.aggregated_metrics or {}).get(name, {}) for name in Load._fields]
        reporting = [x for x in context.running_replicas if all(x in each for each in metrics)]
        loads = [Load(*(each[replica] for each in metrics)) for replica in reporting]
        target = context.target_num_replicas
        wanted = wanted_replicas(loads, self._target_ttft) if loads else target
        return target - 1 if wanted < len(loads) else max(wanted, target), {}
