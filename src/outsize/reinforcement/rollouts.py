"""Samples with the engine, from the very weights that are being trained."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

from outsize.engine.outputs import CompletionOutput, RequestOutput
from outsize.engine.params import SamplingParams
from outsize.engine.request import ForkPoint, Request
from outsize.engine.sampler import make_rule
from outsize.engine.stepping import Stepper
from outsize.engine.writer import ReplyWriter, TokenUpdate
from outsize.memory.adapters import Adapter
from outsize.memory.arena import Arena
from outsize.memory.drive import ReadPattern, SlabSource
from outsize.memory.kv_spill import SpilledPages
from outsize.memory.pin_order import PinOrder
from outsize.memory.pool import Pool
from outsize.memory.row_readers import FindRow, RowReader, SerialRowReader
from outsize.memory.space import Mark, Suballocator
from outsize.memory.weight import Slab, Weight
from outsize.planning.rollouts import RolloutNeeds
from outsize.reinforcement.episodes import Conversation, Episode
from outsize.reinforcement.tools import POLL_SECONDS
from outsize.reporting.timeline import Span
from outsize.runtime.runner import Runner
from outsize.training.step import Progress
from outsize.training.trainer import Trainer


class TrainerSlabs(SlabSource):
    """A trainer's weights as an engine's source. Those that are resident are used in place."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self._values, self._memory = trainer.layout.values, trainer.memory
        self._trains = trainer.state.trains

    def resident(self, slab: Slab) -> int | None:
        return self._memory.device.resident(self._values[slab])

    def read(self, slab: Slab, address: int) -> None:
        self._carry([slab], address, None)

    def fetch_all(self, slabs: Sequence[Slab], address: int) -> Future[None]:
        return self.io.submit(self._carry, slabs, address, self._memory.pool.space.mark())

    def _open_table(self, parts: Sequence[Weight]) -> RowReader:
        """A table that is being trained lies among the state, in whole slabs."""
        if not self._trains(parts[0]):
            return self._memory.files.model.row_reader(parts)
        ram = self._memory.ram

        def finder() -> FindRow:
            room, held = Arena(parts[0].slabs[0].size), None

            def find(part: Weight, row: int) -> tuple[int, int]:
                nonlocal held
                slab, place = part.locate(row)
                if not (address := ram.resident(self._values[slab])) and slab is not held:
                    ram.read(self._values[held := slab], room.address)
                return address or room.address, place

            return find

        return SerialRowReader(parts, finder, self.io)

    def _carry(self, slabs: Sequence[Slab], address: int, after: Mark | None) -> None:
        for slab in slabs:
            fill = partial(self._memory.ram.read, self._values[slab])
            self._memory.pool.space.write(address, slab.size, fill, after)
            address += slab.size


class RolloutEngine:
    """An engine in the trainer's pool, which has the memory that is idle between steps.

    It keeps no keys, values or copies of weights from one call to the next, so no rollout can come
    from older weights. Recorded steps hold only addresses, and so they last.
    """

    def __init__(
        self,
        stack: ExitStack,
        trainer: Trainer,
        needs: RolloutNeeds,
        writer: ReplyWriter,
        spill_folder: Path,
    ) -> None:
        model, memory, source = trainer.model, trainer.memory, TrainerSlabs(trainer)
        pool, pins = memory.pool, PinOrder(model.weights, source.resident)
        if not pool.space.shrinks:  # A GPU's buffers cannot, so the two take turns in the heap's.
            assert memory.heap.buffer
            pool = Pool(memory.heap.total_bytes, Suballocator(memory.heap.buffer, pool.space))
        plan, spilled = needs.plan(pool.spare([]), pins), None
        if plan.spill:
            layout, first = needs.needs.kv, plan.kv_pages
            spilled = SpilledPages(layout, plan.spill, first, spill_folder, ReadPattern())
        own = replace(needs.needs, pins=pins)
        runner = Runner(model, own, plan, pool, source, trainer.backend, spilled)
        self.stepper = Stepper(stack.enter_context(closing(runner)), writer, speculation=True)
        self._trainer = trainer

    def sample(
        self,
        groups: Mapping[int, Sequence[Episode]],
        params: Sequence[SamplingParams],
        progress: Progress,
    ) -> None:
        """Runs each group's episodes to their ends, with the `params` at its place."""
        deque(self.stream(groups, params, progress), maxlen=0)

    def stream(
        self,
        groups: Mapping[int, Sequence[Episode]],
        params: Sequence[SamplingParams],
        progress: Progress,
    ) -> Iterator[int]:
        """The same, and yields each group's place as it ends."""
        with Span("phase", "rollouts"):
            self._trainer.finish_update()
            try:
                adapter = self._trainer.state.adapter
                yield from _Batch(self.stepper, adapter, groups, params).run(progress)
            finally:
                self._hand_back()

    def _hand_back(self) -> None:
        """Memory changes hands only where the pool is short of it, which spares page faults."""
        memory, runner = self._trainer.memory, self.stepper.runner
        self.stepper.reset(keep_memory=True)
        runner.forget_weights()
        if memory.pool.spare([memory.device, memory.heap]) < 0:
            runner.forget_sequences()
            runner.store.workspace.resize(0)
        memory.pool.settle([memory.device, memory.heap])


class _Batch:
    """Episodes under way. Each turn is a request, and one that waits for a tool has none.

    A token's random number follows from its group's seed, its episode's index and its position. So
    it is the same whenever the turn is asked for, and whatever shares its step.
    """

    def __init__(
        self,
        stepper: Stepper,
        adapter: Adapter | None,
        groups: Mapping[int, Sequence[Episode]],
        params: Sequence[SamplingParams],
    ) -> None:
        self._stepper, self._adapter, self._groups, self._params = stepper, adapter, groups, params
        # For each episode that waits: its place, its index, and where its keys and values end.
        self._waiting: dict[Episode, tuple[int, int, ForkPoint | None]] = {}
        self._touched: dict[int, None] = {}  # The groups in which a turn or a call has just ended.

    def run(self, progress: Progress) -> Iterator[int]:
        stepper, episodes = self._stepper, [*chain.from_iterable(self._groups.values())]
        most = sum(episode.room for episode in episodes)
        for place, group in self._groups.items():
            alike = defaultdict(list)
            for index, episode in enumerate(group):
                alike[tuple(episode.tokens)].append(index)
            for indices in alike.values():
                self._ask(place, indices)
        while stepper.busy or self._waiting:
            progress(1 - self._tokens_left() / most)
            if stepper.busy:
                for update in stepper.step():
                    self._take(update)
            else:
                calls = [episode.call for episode in self._waiting if episode.call]
                with Span("phase", "tools"):
                    wait(calls, POLL_SECONDS, FIRST_COMPLETED)
            self._poll()
            touched, self._touched = self._touched, {}
            yield from (n for n in touched if all(each.is_over for each in self._groups[n]))

    def _tokens_left(self) -> int:
        sequences = self._stepper.scheduler.sequences
        asked = sum(seq.request.max_tokens - len(seq.output.token_ids) for seq in sequences)
        return asked + sum(episode.room for episode in self._waiting)

    def _ask(self, place: int, indices: Sequence[int], start: ForkPoint | None = None) -> None:
        """For the next turn of some episodes of a group, which have the same tokens so far."""
        episode = self._groups[place][indices[0]]
        params = replace(self._params[place], stop_token_ids=episode.end_tokens)
        outputs = [CompletionOutput(index) for index in indices]
        request = Request(
            RequestOutput(str(place), None, episode.tokens, outputs),
            params,
            make_rule(params),
            max_tokens=episode.room,
            arrival=place,
            priority=0,
            adapter=self._adapter,
            identity=b"",
            constraint=None,
            shown_tokens=episode.shown_tokens,
            thinking=episode.thinking,
            fork_point=start,
            end_points={} if isinstance(episode, Conversation) else None,
        )
        self._stepper.add(request)

    def _take(self, update: TokenUpdate) -> None:
        request, index = update.request, update.output.index
        if request.error:
            raise request.error
        episode = self._groups[place := int(request.arrival)][index]
        episode.rollout.logprobs.append(update.logprob)
        if update.is_last:
            episode.end_turn(update.output)
            self._touched[place] = None
            if not episode.is_over:
                self._waiting[episode] = place, index, (request.end_points or {}).get(index)

    def _poll(self) -> None:
        for episode in list(self._waiting):
            episode.poll()
            if not episode.call:
                place, index, start = self._waiting.pop(episode)
                self._touched[place] = None
                if not episode.is_over:
                    self._ask(place, [index], start)
