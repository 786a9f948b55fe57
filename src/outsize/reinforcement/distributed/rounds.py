"""One round of the workers' work: some groups are sampled, and each is trained on once it ends.

Each group's gradient is made alone, and they are added in the order of their prompts. So no bit
depends on who computed what, or when.
"""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import ray
from ray.exceptions import RayError

from outsize.engine.params import SamplingParams
from outsize.errors import OutsizeError
from outsize.reinforcement.distributed.pool import Member, Task, WorkerPool
from outsize.reinforcement.distributed.slabs import TrainedSlabs
from outsize.reinforcement.distributed.worker import Trained
from outsize.reinforcement.objective import Objective, advantages
from outsize.reinforcement.prompts import RlPrompt
from outsize.reinforcement.sampling import Scored
from outsize.training.step import Progress

MOST_LOSSES = 4  # Of the workers that had one group.


class Prompts(NamedTuple):
    """What is to be sampled."""

    step: int
    is_eval: bool
    prompts: Sequence[RlPrompt]
    params: Sequence[SamplingParams]


class Round:
    """`samplers` workers begin by sampling. Unless the split `is_fixed`, they too train afterwards.
    With no `objective`, nothing is trained on."""

    def __init__(
        self,
        pool: WorkerPool,
        slabs: TrainedSlabs,
        batch: Prompts,
        objective: Objective | None,
        samplers: int,
        is_fixed: bool,
    ) -> None:
        self._pool, self._slabs, self._batch, self._objective = pool, slabs, batch, objective
        self._samplers, self._is_fixed = samplers, is_fixed
        self.scored: dict[int, Scored] = {}  # These two are by the place of the prompt.
        self.trained: dict[int, Trained] = {}
        self.step_times: dict[int, float] = {}
        self.sampling_seconds = 0.0
        self.unsampled, self.untrained = list(range(len(batch.prompts))), list[int]()
        self.gradients: dict[int, dict[int, Any]] = {}  # References, by place and by slab.
        self._added, self._is_first = 0, True  # How many groups are in the sum.
        self._added_slabs: set[int] = set()  # Of the next.
        self._losses, self._started = Counter[int](), time.perf_counter()

    def run(self, progress: Progress) -> None:
        count = len(self._batch.prompts)
        while len(self.scored) < count or self._added < count * bool(self._objective):
            progress((len(self.scored) + self._added) / (2 * count))
            self._hand_out()
            self._pool.poll()
            self._add_in_order()
        while any(isinstance(each.task, _Sampling) for each in self._pool.members):
            self._pool.poll()

    def train_again(self, progress: Progress) -> None:
        """On the same groups, once the weights have changed."""
        self._added, self._is_first, self.trained = 0, False, {}
        self.untrained = [place for place in self.scored if self._is_trained(place)]
        self.run(progress)

    def on_scored(self, place: int, scored: Scored) -> None:
        self.scored[place], self.sampling_seconds = scored, time.perf_counter() - self._started
        if not self._objective:
            return
        self.untrained += [place] * self._is_trained(place)
        is_last = len(self.scored) == len(self._batch.prompts)
        if is_last and place and self._is_trained(0) and not self._has_gradient(0):
            self.untrained.append(0)

    def on_lost(self, places: Sequence[int]) -> None:
        self._losses.update(places)
        if any(self._losses[place] >= MOST_LOSSES for place in places):
            raise OutsizeError(
                f"{MOST_LOSSES} workers have died on the same prompt. Check the rewards and tools, "
                "--ram, and Ray's logs."
            )

    def _advantages(self, place: int) -> list[float]:
        assert self._objective
        return advantages(self.scored[place].totals, self._objective.settings.loss)

    def _has_gradient(self, place: int) -> bool:
        assert self._objective
        return any(self._advantages(place)) or self._objective.settings.beta > 0

    def _is_trained(self, place: int) -> bool:
        """If no group has a gradient, the first is still scored, to measure the gap."""
        return self._has_gradient(place) or (place == 0 and self._is_idle)

    @property
    def _is_idle(self) -> bool:
        is_whole = len(self.scored) == len(self._batch.prompts)
        return is_whole and not any(map(self._has_gradient, self.scored))

    def _hand_out(self) -> None:
        free = self._pool.free
        if self.unsampled:
            own = [each for each in free if each.number < self._samplers or not self._is_fixed]
            takers = (own or free)[: min(self._samplers, len(self.unsampled))]
            for turn, member in enumerate(takers):
                self._sample(member, self.unsampled[turn :: len(takers)])
            self.unsampled = [] if takers else self.unsampled
        for member in reversed(self._pool.free):
            if self.untrained and (member.number >= self._samplers or not self._is_fixed):
                self.untrained.remove(place := min(self.untrained))
                work = self.scored[place].groups[0], self._advantages(place), self._objective
                self._pool.start(member, _Training(self, place), "train", *work, self._is_first)

    def _sample(self, member: Member, places: list[int]) -> None:
        step, is_eval, *batch = self._batch
        own = ([each[place] for place in places] for each in batch)
        self._pool.start(member, _Sampling(self, places), "sample", step, is_eval, *own)

    def _add_in_order(self) -> None:
        while self._objective and (place := self._added) in self.scored:
            if self._is_trained(place):
                if place not in self.gradients or not self._add(place):
                    return
            elif place == 0 and not any(map(self._has_gradient, self.scored)):
                return  # It may yet be wanted.
            self._added += 1

    def _add(self, place: int) -> bool:
        """A gradient that was lost with its machine is made again, with the same bits."""
        references = self.gradients.pop(place)
        numbers = [number for number in references if number not in self._added_slabs]

        def fetched() -> Iterator[np.ndarray]:
            for number in numbers:
                yield ray.get(references.pop(number))
                self._added_slabs.add(number)

        try:
            self._slabs.add_gradients(numbers, fetched())
        except RayError:
            self.on_lost([place])
            self.untrained.append(place)
            return False
        self._added_slabs = set()
        return True


class _Sampling(Task):
    def __init__(self, round: Round, places: Sequence[int]) -> None:
        self._round, self._places = round, places

    def take(self, reference: Any) -> None:
        if isinstance(result := ray.get(reference), dict):
            self._round.step_times |= result
        else:
            self._round.on_scored(self._places[result[0]], result[1])

    def lose(self) -> None:
        unfinished = [place for place in self._places if place not in self._round.scored]
        self._round.on_lost(unfinished)
        self._round.unsampled += unfinished


class _Training(Task):
    """Gradients stay in Ray's object store until their turn."""

    def __init__(self, round: Round, place: int) -> None:
        self._round, self._place, self._gradients = round, place, list[Any]()
        self._trained: Trained | None = None

    def take(self, reference: Any) -> None:
        if self._trained:
            self._gradients.append(reference)
        else:
            self._trained = ray.get(reference)

    def finish(self) -> None:
        assert self._trained
        ray.get(self._gradients.pop())
        self._round.trained[self._place] = self._trained
        self._round.gradients[self._place] = dict(
            zip(self._trained.slabs, self._gradients, strict=True)
        )

    def lose(self) -> None:
        self._round.on_lost([self._place])
        self._round.untrained.append(self._place)
