"""Samples with the engine, from the very weights that are being trained."""

from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from outsize.engine.outputs import CompletionOutput, RequestOutput
from outsize.engine.params import SamplingParams
from outsize.engine.request import Request
from outsize.engine.sampler import make_rule
from outsize.engine.stepping import Stepper
from outsize.engine.writer import ReplyWriter
from outsize.memory.arena import Arena
from outsize.memory.drive import ReadPattern, SlabSource
from outsize.memory.kv_spill import SpilledPages
from outsize.memory.pin_order import PinOrder
from outsize.memory.pool import Pool
from outsize.memory.row_readers import FindRow, RowReader, SerialRowReader
from outsize.memory.space import Mark, Suballocator
from outsize.memory.weight import Slab, Weight
from outsize.planning.rollouts import RolloutNeeds
from outsize.reporting.timeline import Span
from outsize.runtime.runner import Runner
from outsize.training.step import Progress
from outsize.training.trainer import Trainer


@dataclass(eq=False)
class Rollout:
    """One completion, with the log-probability that each of its tokens had when it was sampled."""

    text: str = ""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    truncated: bool = False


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
        self, prompts: Sequence[list[int]], params: Sequence[SamplingParams], progress: Progress
    ) -> list[list[Rollout]]:
        """A group for each prompt. Ranks each sample some of the groups, and all get them all."""
        ranks, own = self._trainer.ranks, self._trainer.own([1] * len(prompts))
        requests = [self._request(n, prompts[n], params[n]) for n in own]
        with Span("phase", "rollouts"):
            self._trainer.finish_update()
            try:
                groups = self._generate(requests, progress)
            finally:
                self._hand_back()
        sent = [[n, list(map(vars, group))] for n, group in zip(own, groups, strict=True)]
        known = dict(pair for pairs in ranks.gather(sent) for pair in pairs)
        return [[Rollout(**fields) for fields in known[n]] for n in range(len(prompts))]

    def _request(self, turn: int, tokens: list[int], params: SamplingParams) -> Request:
        outputs = [CompletionOutput(index) for index in range(params.n)]
        result, rule = RequestOutput(str(turn), None, tokens, outputs), make_rule(params)
        adapter = self._trainer.state.adapter
        assert params.max_tokens
        return Request(result, params, rule, params.max_tokens, turn, 0, adapter, b"", None, ())

    def _generate(self, requests: Sequence[Request], progress: Progress) -> list[list[Rollout]]:
        groups = {request: [Rollout() for _ in request.result.outputs] for request in requests}
        done, most = 0, sum(request.max_tokens * request.params.n for request in requests)
        for request in requests:
            self.stepper.add(request)
        while self.stepper.busy:
            progress(done / most)
            for update in self.stepper.step():
                request, output = update.request, update.output
                if request.error:
                    raise request.error
                rollout = groups[request][output.index]
                rollout.logprobs.append(update.logprob)
                done += 1
                if update.is_last:
                    rollout.text, rollout.tokens = output.text, output.token_ids
                    rollout.truncated = output.finish_reason == "length"
                    done += request.max_tokens - update.length
        return list(groups.values())

    def _hand_back(self) -> None:
        """Memory changes hands only where the pool is short of it, which spares page faults."""
        memory, runner = self._trainer.memory, self.stepper.runner
        self.stepper.reset(keep_memory=True)
        runner.forget_weights()
        if memory.pool.spare([memory.device, memory.heap]) < 0:
            runner.forget_sequences()
            runner.store.workspace.resize(0)
        memory.pool.settle([memory.device, memory.heap])
