"""Samples from the very weights that are being trained, with the engine's scheduler."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from outsize.engine import sampler
from outsize.engine.assembly import assemble, check_finite
from outsize.engine.outputs import CompletionOutput, RequestOutput
from outsize.engine.params import SamplingParams
from outsize.engine.request import Request, SequenceState
from outsize.engine.sampler import draw_for
from outsize.engine.scheduler import Scheduler
from outsize.engine.step_time import StepTimeModel
from outsize.engine.writer import ReplyWriter
from outsize.memory.kv import KVPages
from outsize.memory.kv_store import KVStore
from outsize.memory.space import Lent
from outsize.memory.workspace import Workspace
from outsize.models.model import Model
from outsize.ops.batch import Batch
from outsize.planning.needs import Needs
from outsize.planning.sampling import divide_loan
from outsize.reporting.timeline import Span
from outsize.runtime.backends import Draws, Scores
from outsize.runtime.executor import Executor
from outsize.text.tokenizer import Tokenizer
from outsize.training.parameters import Parameters
from outsize.training.trainer import Progress, Trainer


@dataclass(eq=False)
class Rollout:
    output: CompletionOutput
    logprobs: list[float] = field(default_factory=list)


class Sampler:
    """Its keys, values and activations lie in the trainer's heap, which is idle between steps.
    Nothing is kept from one call to the next, so no rollout can come from older weights."""

    def __init__(
        self,
        trainer: Trainer,
        model: Model,
        needs: Needs,
        tokenizer: Tokenizer,
        eos: Collection[int],
        longest: int,
    ) -> None:
        place = trainer.place
        assert place.heap.buffer
        self._tokens, workspace, pages = divide_loan(needs, place.heap.buffer.size, longest)
        loan = Lent(place.heap.buffer)
        self._workspace, self._kv = Workspace(workspace, loan), KVPages(needs.kv, pages, loan)
        self._workspace.resize(workspace)
        self._trainer, self._model, self._head_rows = trainer, model, needs.head_rows(self._tokens)
        self._writer = ReplyWriter(place.cpu, tokenizer, eos)

    def sample(
        self, prompts: Sequence[list[int]], params: Sequence[SamplingParams], progress: Progress
    ) -> list[list[Rollout]]:
        """Ranks each sample some of the groups, and all get them all."""
        ranks, own = self._trainer.ranks, self._trainer.own([1] * len(prompts))
        with Span("phase", "rollouts"):
            groups = self._sample([prompts[n] for n in own], [params[n] for n in own], progress)
        if ranks.size == 1:
            return groups
        sent = [[n, list(map(_written, group))] for n, group in zip(own, groups, strict=True)]
        known = dict(pair for pairs in ranks.gather(sent) for pair in pairs)
        return [list(map(_read, known[n])) for n in range(len(prompts))]

    def _sample(
        self, prompts: Sequence[list[int]], params: Sequence[SamplingParams], progress: Progress
    ) -> list[list[Rollout]]:
        self._kv.free_all()
        _, perform = self._trainer.lend(self._workspace, self._kv)
        groups: dict[Request, list[SequenceState]] = {}
        scheduler = Scheduler([kv := KVStore(self._kv)], None, StepTimeModel(None), self._tokens)
        for turn, (tokens, own) in enumerate(zip(prompts, params, strict=True)):
            request = _request(turn, tokens, own)
            groups[request] = self._writer.choices(request)
            scheduler.add(*groups[request])
        rollouts = {c: Rollout(c.output) for group in groups.values() for c in group}
        done, most = 0, sum(seq.request.max_tokens for seq in rollouts)
        while scheduler.running or scheduler.waiting:
            progress(done / most)
            batch, wanted, rows = assemble(work := scheduler.schedule(), {})
            # A prompt's row serves its whole group, so it has no one draw.
            draws = [
                draw_for(c, position) if c.output.token_ids else None for c, position, _ in wanted
            ]
            kv.start_transfers()
            scores = perform(partial(self._pass, batch, rows, draws))
            for (seq, position, _), row in zip(wanted, scores, strict=True):
                check_finite(row)
                # The first sequence reads the prompt for the whole group.
                for each in scheduler.sampling(seq, position):
                    self._writer.write(each, position, row)
                    rollouts[each].logprobs.append(each.logprob)
                    finished = each.output.finished()
                    done += (
                        each.request.max_tokens - len(each.output.token_ids) + 1 if finished else 1
                    )
            for seq, _, end in work:
                seq.computed = end
            scheduler.drop_finished()
            scheduler.write_behind()
        return [[rollouts[seq] for seq in group] for group in groups.values()]

    def _pass(
        self, batch: Batch, rows: Sequence[int], draws: Draws, parameters: Parameters
    ) -> Scores:
        if parameters.adapter:
            batch = Batch([replace(each, adapter=parameters.adapter) for each in batch.segments])
        executor = Executor(self._model, parameters.backend, parameters.store, self._head_rows)
        return executor.logits(executor.forward(batch), rows, draws)


def _written(rollout: Rollout) -> list[Any]:
    output = rollout.output
    fields = {
        name: getattr(output, name) for name in ("index", "text", "token_ids", "finish_reason")
    }
    return [fields, rollout.logprobs]


def _read(written: list[Any]) -> Rollout:
    return Rollout(CompletionOutput(**written[0]), written[1])


def _request(turn: int, tokens: list[int], params: SamplingParams) -> Request:
    result = RequestOutput(str(turn), None, tokens, [CompletionOutput(n) for n in range(params.n)])
    assert params.max_tokens
    return Request(
        result, params, sampler.make_rule(params), params.max_tokens, turn, 0, None, b"", None, ()
    )
