"""One step's arithmetic: each pass forwards block by block, through the loss, and back."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from outsize.models.model import Block, Model
from outsize.ops.batch import Batch
from outsize.ops.tape import Keep, Saved, Tape
from outsize.planning.training_plan import ActivationPolicy
from outsize.training.parameters import Parameters
from outsize.training.passes import Pass
from outsize.training.spill import ActivationOffload, Spilled

# Gives how much each of a pass's labels counts. It may ask for their log-probabilities first.
Weigh = Callable[[Pass, Callable[[], list[float]]], Sequence[float]]
Done = Callable[[int], None]  # Gets the first block whose gradients are complete.


class Outcome(NamedTuple):
    logprobs: list[float]  # Of each label.
    grad_norm: float


class Hooks(NamedTuple):
    # Called where no piece is held, so it may raise.
    between_blocks: Callable[[], None] = lambda: None
    # Called once the weights have taken the last step's update.
    updated: Callable[[], None] = lambda: None


class Step:
    def __init__(
        self, model: Model, policy: ActivationPolicy, parameters: Parameters, hooks: Hooks
    ) -> None:
        self.spilled = Spilled()  # By the last pass.
        self.parameters = parameters
        self._model, self._tactic, self._hooks = model, policy, hooks
        self._mover, self._heap = parameters.mover, parameters.heap
        self._heap.rows = policy.pass_tokens

    def train(self, passes: Sequence[Pass], weigh: Weigh) -> Outcome:
        """Leaves the gradients of the sum of each label's -weight * logprob."""
        return Outcome(self.accumulate(passes, weigh), self.parameters.gradient_norm())

    def accumulate(
        self, passes: Sequence[Pass], weigh: Weigh, done_from: Done = lambda block: None
    ) -> list[float]:
        logprobs: list[float] = []
        for each in passes:
            self.parameters.last_pass = each is passes[-1]
            logprobs += self._train_pass(each, weigh, each is passes[0], done_from)
        self.parameters.complete_gradients()
        return logprobs

    def score(self, each: Pass) -> list[float]:
        """The log-probability of each label."""
        ops = self.parameters.ops(len(each.batch))
        hidden = self._model.embed(ops, each.batch)
        for block in self._model.blocks:
            self._hooks.between_blocks()
            hidden = block(ops, hidden, each.batch)
        return self._head(each, hidden, None, ())

    def _train_pass(self, each: Pass, weigh: Weigh, first: bool, done_from: Done) -> list[float]:
        model, policy, batch = self._model, self._tactic, each.batch
        backward = self.parameters.backward(batch.bounds, [s.start for s in batch.segments])
        new_tape = partial(Tape, self.parameters.ops(len(batch)), backward)
        spill = ActivationOffload(self.parameters)
        tape = new_tape(_in_memory)
        hidden = tape.end(model.embed(tape, batch))
        tapes: list[Callable[[], Tape]] = [partial(_same, tape)]
        for place, block in enumerate(model.blocks):
            self._hooks.between_blocks()
            kept = place >= len(model.blocks) - policy.kept_blocks
            keep: Keep = spill if policy.spill and not kept else _in_memory
            wanted = tape.wanted
            if policy.recompute and not kept:
                saved, tape = keep(hidden), new_tape(_nowhere)
                hidden = tape.end(block(tape, tape.begin(hidden, wanted), batch))
                tapes.append(partial(_replay, new_tape, block, batch, saved, wanted, tape))
                del saved
            else:
                tape = new_tape(keep)
                hidden = tape.end(block(tape, tape.begin(hidden, wanted), batch))
                tapes.append(partial(_same, tape))

        gradient: Tensor | None = self._heap.take(*hidden.shape)
        weights = weigh(each, partial(self._head, each, hidden, None, ()))
        logprobs = self._head(each, hidden, gradient, weights)
        del hidden
        if first:
            self.parameters.finish_update()
            self._hooks.updated()
        while gradient is not None:
            self._hooks.between_blocks()
            gradient = tapes.pop()().backward(gradient)
            if self.parameters.last_pass and self.parameters.adds_in_ram:
                done_from(len(tapes) - 1)
        spill.close()
        self.spilled = spill.total
        return logprobs

    def _head(
        self, each: Pass, hidden: Tensor, gradient: Tensor | None, weights: Sequence[float]
    ) -> list[float]:
        """Logits are made for trained rows only, a chunk at a time. Fills `gradient` if given."""
        if gradient is not None:
            self._mover.copy(gradient.data_ptr(), 0, gradient.nbytes)
        logprobs: list[float] = []
        self._heap.rows = size = self._tactic.head_rows
        for edges in each.chunks(size):
            self._hooks.between_blocks()
            logprobs += self._chunk(each, edges, hidden, gradient, weights)
        self._heap.rows = self._tactic.pass_tokens
        return logprobs

    def _chunk(
        self,
        each: Pass,
        edges: list[int],
        hidden: Tensor,
        gradient: Tensor | None,
        weights: Sequence[float],
    ) -> list[float]:
        rows, labels = (x[edges[0] : edges[-1]] for x in (each.rows, each.labels))
        backward = self.parameters.backward([edge - edges[0] for edge in edges], ())
        width, places = hidden.shape[1], range(len(rows))
        chosen = self._heap.take(len(rows), width)
        self._mover.copy_rows(chosen.data_ptr(), places, hidden.data_ptr(), rows, width)
        tape = Tape(self.parameters.ops(len(rows)), backward, _in_memory)
        logits = tape.end(self._model.head(tape, tape.begin(chosen, wanted=True)))
        logprobs = backward.label_logprobs(logits, labels)
        if gradient is not None:
            part = tape.backward(backward.loss(logits, labels, weights[edges[0] : edges[-1]]))
            assert part is not None
            self._mover.copy_rows(gradient.data_ptr(), rows, part.data_ptr(), places, width)
        return logprobs


def _replay(
    new_tape: Callable[..., Tape],
    block: Block,
    batch: Batch,
    saved: Saved,
    wanted: bool,
    first: Tape,
) -> Tape:
    tape = new_tape(_in_memory, first.last_saver)
    tape.end(block(tape, tape.begin(saved(), wanted), batch))
    return tape


def _same(tape: Tape) -> Tape:
    return tape


def _in_memory(x: Tensor) -> Saved:
    return lambda: x


def _nowhere(x: Tensor) -> Saved:
    def lost() -> Tensor:
        raise AssertionError("a block that is recomputed keeps only its input")

    return lost
