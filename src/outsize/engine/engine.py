"""Continuous batching: requests join and leave between steps, and never affect each other."""

import random
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, NamedTuple

from outsize.checkpoint.adapters import AdapterFolder
from outsize.checkpoint.cache import Cache
from outsize.engine.assembly import Wanted, assemble, check_finite, draws
from outsize.engine.constraint import Vocabulary
from outsize.engine.defaults import GenerationDefaults
from outsize.engine.drafts import Proposal
from outsize.engine.intake import Intake
from outsize.engine.pace import Pace
from outsize.engine.params import SamplingParams
from outsize.engine.prefix_cache import PrefixCache
from outsize.engine.request import Choice, Request
from outsize.engine.scheduler import Scheduler, Work
from outsize.engine.speculation import Speculator
from outsize.engine.state_cache import StateCache
from outsize.engine.writer import ReplyWriter, Update
from outsize.errors import DamagedError, InputError
from outsize.runtime.backends import Scores
from outsize.runtime.gpu_loader import find_loader
from outsize.runtime.options import Options
from outsize.runtime.parallel.opening import open_share
from outsize.runtime.runner import Runner
from outsize.text.chat import ChatTemplate
from outsize.text.tokenizer import Tokenizer
from outsize.timeline import Span

# When weights stream anyway, idle KV pages may take this share of the Store's room from them.
IDLE_SHARE = 1 / 16


class _Aside(NamedTuple):
    """A step that is under way in the lane."""

    work: list[Work]
    wanted: Wanted
    scores: Future[Scores]


class _Flight(NamedTuple):
    """A step that is on its way through the other ranks."""

    work: list[Work]  # Without the chunks of prompts that no scores come back for.
    wanted: Wanted
    finish: Callable[[], Scores]
    spans: list[tuple[int, int]]
    started: float


class Engine:
    """Only `intake`, `template` and `tokenizer` may be used from a second thread."""

    def __init__(
        self,
        runner: Runner,
        vocabulary: Vocabulary,
        defaults: GenerationDefaults,
        adapters: Mapping[str, AdapterFolder],
        own_adapter: AdapterFolder | None,
        on_damage: Callable[[DamagedError], DamagedError],
        speculation: bool,
    ) -> None:
        self.runner = runner
        self.tokenizer = vocabulary.tokenizer
        self.tokenizer.limit = runner.plan.max_model_len
        self.template = ChatTemplate(self.tokenizer)
        self.defaults = defaults
        self.intake = Intake(runner, vocabulary, adapters, own_adapter)
        self.pace = Pace(None)
        self.scheduler = self._new_scheduler()
        self._aside: _Aside | None = None
        self._flights: deque[_Flight] = deque()
        self._phase = Span("phase", "idle")
        self.speculator = Speculator(runner) if speculation else None
        self._writer = ReplyWriter(runner.cpu, self.tokenizer, defaults.eos_token_ids)
        self._on_damage = on_damage

    @classmethod
    def open(cls, model: str, options: Options, grammars: bool = False) -> "Engine":
        """With `grammars`, the tables of structured output are built now, within the budget."""
        loader = find_loader(model, options)
        # These come first, so that the planner measures the memory that they take.
        tokenizer = Tokenizer(
            loader.source.folder, loader.source.side_files(), Cache(options.cache_dir).root
        )
        if loader.draft:
            source = loader.draft.source
            if not tokenizer.agrees_with(Tokenizer(source.folder, source.side_files())):
                raise InputError(
                    f"{source.name} has another tokenizer, so it cannot be the --draft."
                )
        eos = loader.config.get("eos_token_id"), tokenizer.eos_token_id
        defaults = GenerationDefaults.read(loader.source.folder, *eos)
        vocabulary = Vocabulary(tokenizer, loader.model.vocab_size, defaults.eos_token_ids)
        if grammars and vocabulary.can_end:
            _ = vocabulary.compiled
        return cls(
            open_share(loader, options),
            vocabulary,
            defaults,
            loader.adapters,
            loader.own_adapter,
            loader.damaged,
            options.speculation,
        )

    @property
    def busy(self) -> bool:
        return bool(
            self.scheduler.running or self.scheduler.waiting or self._aside or self._flights
        )

    def aim_for(self, seconds_per_token: float) -> float:
        """Times a few steps, and gives the time between tokens that the engine can keep to."""
        plan, vocab_size = self.runner.plan, self.runner.model.vocab_size
        length = max(1, min(32, plan.max_model_len - 3))
        for tokens, max_tokens in (1, 1), (length, 3):
            self.pace.pass_seconds = 0  # The very first step also touches new memory.
            prompt = random.choices(range(vocab_size), k=tokens)
            self.submit(prompt, SamplingParams(max_tokens=max_tokens, ignore_eos=True))
            while self.busy:
                self._step(None)
        self._abort_all()  # None of that should be cached, or counted.
        self.pace.target = seconds_per_token
        return self.pace.reachable_target

    def submit(self, tokens: Sequence[int], params: SamplingParams, **options: Any) -> Request:
        """Takes what `Intake.prepare` does."""
        self.add(request := self.intake.prepare(tokens, params, **options))
        return request

    def add(self, request: Request) -> None:
        for choice in self._writer.choices(request):
            self.scheduler.add(choice)

    def cancel(self, *requests: Request) -> None:
        """Frees their memory at once."""
        if self._aside and any(choice.request in requests for choice, *_ in self._aside.work):
            wait([self._aside.scores])  # It is still using that memory.
        for request in requests:
            for output in request.result.outputs:
                output.finish_reason = output.finish_reason or "abort"
        self.scheduler.drop_finished(also_waiting=True)
        self.scheduler.write_behind()

    def step(self) -> list[Update]:
        """Runs one batch. If it raises, even for Ctrl-C, every request is aborted."""
        try:
            with Span("phase", "idle") as self._phase:
                updates = self._drop_unloadable()
                updates += self._step(self.speculator)
                self.scheduler.write_behind()
        except BaseException as error:
            self._abort_all()
            if isinstance(error, DamagedError):
                raise self._on_damage(error) from error
            raise
        return updates

    def close(self) -> None:
        self._abort_all()
        self.runner.close()

    def _step(self, speculator: Speculator | None) -> list[Update]:
        updates = []
        if (aside := self._aside) and aside.scores.done():
            self._aside, self.scheduler.far_is_busy = None, False
            updates += self._take_in(aside.work, aside.wanted, aside.scores.result(), {})[0]
        work = self._schedule()
        if self.runner.depth > 1 and (self._flights or self._leaves_more(work)):
            return self._relay(work)
        if self.runner.lane and (far := [item for item in work if item.choice.far]):
            batch, wanted, rows = assemble(far, {})
            self._aside = _Aside(far, wanted, self.runner.run_aside(batch, rows, draws(wanted)))
            work, self.scheduler.far_is_busy = work[: -len(far)], True
        if work:
            return updates + self._run(work, speculator)
        if not updates:
            self._await_transfers()
        return updates

    def _schedule(self) -> list[Work]:
        # Sequences that share an adapter then share the reading of it.
        if len(work := self.scheduler.schedule()) > 1:
            work.sort(key=lambda w: (w.choice.far, w.choice.request.identity))
        return work

    def _leaves_more(self, work: list[Work]) -> bool:
        """Whether another step could start before this one is over."""
        whole = sum(end == len(choice.tokens) for choice, _, end in work)
        return bool(work) and whole < len(self.scheduler.running)

    def _relay(self, work: list[Work]) -> list[Update]:
        """Starts a step for each rank that has none, and takes in the oldest."""
        while work:
            self._launch(work)
            work = self._schedule() if len(self._flights) < self.runner.depth else []
        flight = self._flights.popleft()
        self.scheduler.busy -= {item.choice for item in flight.work}
        updates, _ = self._take_in(flight.work, flight.wanted, flight.finish(), {})
        self.pace.observe(flight.spans, time.perf_counter() - flight.started, 0)
        return updates

    def _launch(self, work: list[Work]) -> None:
        self._name_phase(work)
        batch, wanted, rows = assemble(work, {})
        self._make_room(len(batch), len(rows))
        started, scored, awaited = time.perf_counter(), {choice for choice, *_ in wanted}, []
        finish = self.runner.start(batch, rows, draws(wanted) if self.runner.plan.gpu else ())
        for item in work:
            if item.choice in scored or item.end == len(item.choice.tokens):
                awaited.append(item)
                self.scheduler.busy.add(item.choice)
            else:
                item.choice.computed = item.end
        spans = [(start, end) for _, start, end in work]
        self._flights.append(_Flight(awaited, wanted, finish, spans, started))

    def _name_phase(self, work: list[Work]) -> list[Choice]:
        """Gives the streams, if the step is theirs alone."""
        streams = [c for c, start, _ in work if c.output.token_ids and start == len(c.tokens) - 1]
        alone = streams if len(streams) == len(work) else []
        self._phase.name = "decode" if alone else "prefill and decode" if streams else "prefill"
        return alone

    def _run(self, work: list[Work], speculator: Speculator | None) -> list[Update]:
        alone = self._name_phase(work)
        proposals = speculator.propose(alone, self.scheduler) if speculator else {}
        batch, wanted, rows = assemble(work, proposals)
        self._make_room(len(batch), len(rows))

        started, attended = time.perf_counter(), self.runner.attention_seconds
        scores = self.runner.run(batch, rows, draws(wanted) if self.runner.plan.gpu else ())
        updates, accepted = self._take_in(work, wanted, scores, proposals)
        seconds, attending = time.perf_counter() - started, self.runner.attention_seconds - attended
        spans = [(each.start, each.start + len(each.token_ids)) for each in batch.segments]
        self.pace.observe(spans, seconds, attending)
        if speculator:
            speculator.observe(accepted, seconds)
        return updates

    def _take_in(
        self,
        work: list[Work],
        wanted: Wanted,
        scores: Scores,
        proposals: Mapping[Choice, Proposal],
    ) -> tuple[list[Update], dict[Proposal, int]]:
        """Also says how many guesses of each proposal were right."""
        updates, failed = [], {}
        accepted = dict.fromkeys(proposals.values(), 0)
        cancelled = {choice for choice, *_ in work if choice.output.finished()}
        for (choice, position, guess), row in zip(wanted, scores, strict=True):
            if choice in cancelled:
                continue
            if guess is not None:
                agreed = choice.tokens[position:] == [guess]
                if not agreed or choice.output.finished() or choice.request in failed:
                    continue
                accepted[proposals[choice]] += 1
            try:
                check_finite(row)
                updates += self._writer.write(choice, position, row)
            except Exception as error:  # One request's fault ends only that request.
                failed[choice.request] = error
        for choice, _, end in work:
            choice.computed = end
            if not (
                choice.left or choice.request.max_tokens or choice in cancelled
            ):  # It only scores.
                choice.output.finish_reason = "length"
                updates.append(Update(choice.request, choice.output, "", 0))
        for proposal, count in accepted.items():
            choice = proposal.choice
            self.scheduler.cache_of(choice).publish(choice, choice.computed + count)
            choice.computed += count
        self.scheduler.drop_finished()
        return updates + [self._fail(*failure) for failure in failed.items()], accepted

    def _await_transfers(self) -> None:
        self._make_room(1, 1)
        transfers: list[Future[Any]] = [self._aside.scores] if self._aside else []
        for choice in self.scheduler.running:
            transfers += [restore.sound for restore in choice.restores][:1]
            if choice.adapter_arrival and not choice.adapter_arrival.done():
                transfers.append(choice.adapter_arrival)
        with Span("wait", "transfer"):
            wait(transfers, timeout=0.02, return_when=FIRST_COMPLETED)

    def _drop_unloadable(self) -> list[Update]:
        if not self.runner.plan.adapters:
            return []
        arrivals = {choice.request: choice.adapter_arrival for choice in self.scheduler.running}
        return [
            self._fail(request, error)
            for request, arrival in arrivals.items()
            if arrival and arrival.done() and isinstance(error := arrival.exception(), Exception)
        ]

    def _fail(self, request: Request, error: Exception) -> Update:
        request.error = error
        self.cancel(request)
        return Update(request, request.result.outputs[0], "", 0)

    def _make_room(self, tokens: int, scored: int) -> None:
        """Idle pages never push out a model that would otherwise fit."""
        cache, store = self.scheduler.cache, self.runner.store
        while cache.idle_bytes and (shortfall := self.runner.shortfall(tokens, scored)) > 0:
            if shortfall > cache.idle_bytes <= IDLE_SHARE * store.capacity:
                break
            cache.evict()
        self.runner.make_room(tokens, scored)

    def _new_scheduler(self) -> Scheduler:
        store = self.runner.store
        cache = PrefixCache(store.kv, store.disk_pages, store.spilled)
        if state_pages := self.runner.plan.state_pages:
            cache = StateCache(store.kv, state_pages)
        far = PrefixCache(self.runner.far_kv, None) if self.runner.far_kv else None
        if far:
            far.prompt_tokens = cache.prompt_tokens
        plan = self.runner.plan
        lane_tokens = plan.cpu.lane_tokens if plan.cpu else 0
        return Scheduler(
            cache, store.adapters, self.pace, plan.step_tokens, far, lane_tokens, self.runner.depth
        )

    def _abort_all(self) -> None:
        """Forgets the pages in memory too, since some may never have been filled."""
        for choice in (*self.scheduler.running, *self.scheduler.waiting):
            choice.output.finish_reason = choice.output.finish_reason or "abort"
        if self._aside:
            wait([self._aside.scores])
            self._aside = None
        self._flights.clear()
        self.runner.forget_sequences()
        self.scheduler = self._new_scheduler()
