"""One step: schedule, run the batch, and write the tokens that it gives."""

import time
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from typing import Any

from outsize.engine.drafts import Proposal
from outsize.engine.model_input import ModelInput
from outsize.engine.request import Request, SequenceState
from outsize.engine.scheduler import ScheduledTokens, Scheduler
from outsize.engine.speculation import Speculator
from outsize.engine.step_time import StepTimeModel
from outsize.engine.writer import ReplyWriter, TokenUpdate
from outsize.reporting.timeline import Span
from outsize.runtime.backends import Scores
from outsize.runtime.runner import Runner

# When weights stream anyway, idle KV pages may take this share of the pool from them.
IDLE_SHARE = 1 / 16


class Stepper:
    """Runs requests on a Runner, one step at a time. `overlapping.py` has steps that overlap."""

    def __init__(self, runner: Runner, writer: ReplyWriter, speculation: bool) -> None:
        self.runner, self._writer = runner, writer
        self.step_time = StepTimeModel(None, runner.plan.cached_experts < runner.plan.experts)
        self.speculator = Speculator(runner) if speculation else None
        self.scheduler = Scheduler(runner, self.step_time)
        self._on_gpu = not runner.store.pool.space.is_ram
        self._phase = Span("phase", "idle")

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def add(self, request: Request) -> None:
        self.scheduler.add(*self._writer.sequences(request))

    def step(self) -> list[TokenUpdate]:
        """Runs one batch. If it raises, only `reset` may follow."""
        with Span("phase", "idle") as self._phase:
            for seq in self.scheduler.running:
                if seq.request.export and not seq.kv.restore:
                    seq.request.export.before_step(self.scheduler.manager_of(seq))
            updates = self._drop_unloadable() + self.advance(self.speculator)
            self.scheduler.write_behind()
        return updates

    def cancel(self, *requests: Request) -> None:
        """Frees their memory at once."""
        for request in requests:
            for output in request.result.outputs:
                output.finish_reason = output.finish_reason or "abort"
        self.scheduler.drop_finished(also_waiting=True)
        self.scheduler.write_behind()

    def reset(self, keep_memory: bool = False) -> None:
        """Aborts every request, and forgets the pages in memory, some of which may be unfilled."""
        for seq in self.scheduler.sequences:
            seq.output.finish_reason = seq.output.finish_reason or "abort"
        self.runner.forget_sequences(keep_memory)
        self.scheduler = Scheduler(self.runner, self.step_time)

    def settle(self) -> None:
        """Makes room in the pool for work between steps."""
        self._make_room(1, 1)

    def advance(self, speculator: Speculator | None) -> list[TokenUpdate]:
        """A step that leaves nothing on the drive."""
        return self._run(self._schedule(), speculator)

    def _schedule(self) -> list[ScheduledTokens]:
        # Sequences that share an adapter then share the reading of it.
        if len(work := self.scheduler.schedule()) > 1:
            work.sort(key=lambda w: (w.seq.on_host, w.seq.request.identity))
        return work

    def _run(self, work: list[ScheduledTokens], speculator: Speculator | None) -> list[TokenUpdate]:
        if not work:
            self._await_transfers()
            return []
        alone = self._name_phase(work)
        step = ModelInput(work, speculator.propose(alone, self.scheduler) if speculator else {})
        self._make_room(len(step.batch), len(step.rows))

        executor = self.runner.executor
        started, attended = time.perf_counter(), executor.attention_seconds
        with self._exporting(work):
            scores = self.runner.run(step.batch, step.rows, step.draws() if self._on_gpu else ())
            updates, accepted = self._take_in(step, scores)
        seconds = time.perf_counter() - started
        self.step_time.observe(step.spans, seconds, executor.attention_seconds - attended)
        if speculator:
            speculator.observe(accepted, seconds)
        return updates

    @contextmanager
    def _exporting(self, work: list[ScheduledTokens]) -> Iterator[None]:
        """Sends the pages that a step fills for other replicas."""
        runner, scheduler = self.runner, self.scheduler
        exports = {each: export for each in work if (export := each.seq.request.export)}
        store = runner.store.kv_store
        runner.block_listeners = [
            export.during_step(store, runner.model, *each)
            for each, export in exports.items()
            if not each.seq.on_host
        ]
        yield
        runner.block_listeners = []
        for (seq, _, _), export in exports.items():
            export.after_step(scheduler.manager_of(seq), seq)

    def _take_in(
        self, step: ModelInput, scores: Scores
    ) -> tuple[list[TokenUpdate], dict[Proposal, int]]:
        """Also says how many tokens of each proposal were accepted."""
        updates, failed = [], {}
        accepted = dict.fromkeys(step.proposals.values(), 0)
        cancelled = {seq for seq, *_ in step.work if seq.output.finished()}
        for (seq, position, drafted), row in zip(step.scored, scores, strict=True):
            if seq in cancelled:
                continue
            if drafted is not None:
                agreed = seq.tokens[position:] == [drafted]
                if not agreed or seq.output.finished() or seq.request in failed:
                    continue
                accepted[step.proposals[seq]] += 1
            try:
                for each in self.scheduler.sampling(seq, position):
                    started = time.perf_counter()
                    updates += self._writer.write(each, position, row)
                    seq.request.group.observe(time.perf_counter() - started)
            except Exception as error:  # One request's fault ends only that request.
                failed[seq.request] = error
        failed |= self._pool(step) if step.pooled else {}
        for seq, _, end in step.work:
            seq.computed = end
            only_scores = not seq.request.max_tokens
            if only_scores and not seq.left and seq not in cancelled and seq.request not in failed:
                for output in seq.request.result.outputs:
                    output.finish_reason = "length"
                    updates.append(TokenUpdate(seq.request, output, "", 0))
        for proposal, count in accepted.items():
            proposal.seq.computed += count
        if self.speculator:
            self.speculator.follow(step)
        self.scheduler.drop_finished()
        return updates + [self.fail(*failure) for failure in failed.items()], accepted

    def _pool(self, step: ModelInput) -> dict[Request, Exception]:
        """Gives the requests that fail."""
        failed, pooling = dict[Request, Exception](), step.pooled[0][0].pooling
        assert pooling
        head = self.runner.model.head if pooling.is_score else self.runner.model.collapse
        rows = self.runner.outputs(step.pooled_rows, head).numpy()
        for request, count in step.pooled:
            assert request.pooling
            started, own, rows = time.perf_counter(), rows[:count], rows[count:]
            try:
                request.pooling.add(own)
            except Exception as error:
                failed[request] = error
            request.group.observe(time.perf_counter() - started)
        return failed

    def _name_phase(self, work: list[ScheduledTokens]) -> list[SequenceState]:
        """Gives the decoding sequences, if the step is theirs alone."""
        decoding = [s for s, start, _ in work if s.output.token_ids and start == len(s.tokens) - 1]
        alone = decoding if len(decoding) == len(work) else []
        self._phase.name = "decode" if alone else "prefill and decode" if decoding else "prefill"
        return alone

    def _await_transfers(self, *others: Future[Any]) -> None:
        self._make_room(1, 1)
        transfers = list(others)
        for seq in self.scheduler.running:
            if seq.kv.restore:
                transfers += [read for read in seq.kv.restore.reads if not read.done()]
            if seq.adapter_arrival and not seq.adapter_arrival.done():
                transfers.append(seq.adapter_arrival)
        with Span("wait", "transfer"):
            wait(transfers, timeout=0.02, return_when=FIRST_COMPLETED)

    def _drop_unloadable(self) -> list[TokenUpdate]:
        if not self.runner.store.adapters.limit:
            return []
        arrivals = {seq.request: seq.adapter_arrival for seq in self.scheduler.running}
        return [
            self.fail(request, error)
            for request, arrival in arrivals.items()
            if arrival and arrival.done() and isinstance(error := arrival.exception(), Exception)
        ]

    def fail(self, request: Request, error: Exception) -> TokenUpdate:
        request.error = error
        self.cancel(request)
        return TokenUpdate(request, request.result.outputs[0], "", 0)

    def _make_room(self, tokens: int, scored: int) -> None:
        """Idle pages never push out a model that would otherwise fit."""
        cache, store = self.scheduler.cache, self.runner.store
        while cache.idle_bytes and (shortfall := self.runner.shortfall(tokens, scored)) > 0:
            if shortfall > cache.idle_bytes <= IDLE_SHARE * store.pool.capacity:
                break
            cache.evict()
        self.runner.make_room(tokens, scored)
