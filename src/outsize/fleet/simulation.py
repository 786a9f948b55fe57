"""Replays a trace against a described fleet, with the real router, in simulated time."""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

from outsize.fleet.routing import ReplicaFacts, RoutedRequest, Router
from outsize.fleet.simulated_replica import SimulatedReplica, SimulatedSequence, StepCosts
from outsize.measuring.latency import Slo
from outsize.measuring.load import RequestTiming
from outsize.measuring.traces import Arrival


class Limits(NamedTuple):
    """Each replica's, as `outsize serve` names them."""

    target_tpot: float
    max_queue: int


class Simulation:
    """A fleet with a replica for each of `costs`."""

    def __init__(self, costs: Sequence[StepCosts], limits: Limits) -> None:
        self.replicas = [SimulatedReplica(each, limits.target_tpot) for each in costs]
        self.timings: list[RequestTiming] = []
        self._router, self._events = Router(), list[tuple[float, int]]()
        self._room = limits.max_queue * len(costs)
        self._ended: list[RequestTiming] = []
        self._router.update(
            ReplicaFacts(
                str(number),
                each.step_time.least_token_seconds(own.plan.step_tokens),
                each.step_time.pass_seconds,
                kind=str(id(own)),
                context=each.context,
            )
            for number, (each, own) in enumerate(zip(self.replicas, costs, strict=True))
        )
        self._shortest = min(each.context for each in self.replicas)

    def run(self, arrivals: Sequence[Arrival]) -> list[RequestTiming]:
        for arrival in arrivals:
            self._take(arrival)
        self._run_until(math.inf)
        return self.timings

    def meets(self, arrivals: Sequence[Arrival], slo: Slo, share: float) -> bool:
        """Whether that share of the requests is within the SLO. It stops once that cannot be."""
        allowed = (1 - share) * len(arrivals) + 1e-9
        for arrival in [*arrivals, None]:
            self._take(arrival) if arrival else self._run_until(math.inf)
            while self._ended:
                allowed -= not slo.met_by(self._ended.pop())
            if allowed < 0:
                return False
        return True

    def _take(self, arrival: Arrival) -> None:
        now, prompt, reply = arrival
        self._run_until(now)
        self.timings.append(timing := RequestTiming(now, reply, last=now, prompt_tokens=prompt))
        request = RoutedRequest(prompt, least_context=(prompt + 1) * (prompt >= self._shortest))
        if not self._room:
            return self._refuse(timing, "The server's queue is full")
        facts = self._router.assign(request)
        assert facts
        if prompt >= facts.context:
            self._router.release(request)
            return self._refuse(timing, "The prompt is longer than the context")
        timing.wanted_tokens = min(reply, facts.context - prompt)
        replica, self._room = self.replicas[number := int(facts.id)], self._room - 1
        due = replica.due
        replica.add(SimulatedSequence(timing, request), now)
        if replica.due != due:
            heapq.heappush(self._events, (replica.due, number))
        return None

    def _refuse(self, timing: RequestTiming, reason: str) -> None:
        timing.error = reason
        self._ended.append(timing)

    def _run_until(self, end: float) -> None:
        events, router = self._events, self._router
        while events and events[0][0] <= end:
            now, number = heapq.heappop(events)
            if (replica := self.replicas[number]).due != now:  # That run was cut short.
                continue
            for seq in replica.finish_run():
                if (timing := seq.timing).first is None:
                    timing.first = now
                    router.answered(seq.routed)
                if seq.finished():
                    timing.last, timing.reply_tokens = now, timing.wanted_tokens
                    router.release(seq.routed)
                    self._ended.append(timing)
                    self._room += 1
            if replica.due < math.inf:
                heapq.heappush(events, (replica.due, number))
