"""One step's arithmetic: each micro-batch forwards block by block, through the loss, and back."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any

from torch import Tensor

from outsize.memory.heap import Heap
from outsize.memory.kv import KVPages
from outsize.models.model import Block, Model
from outsize.ops.autograd import Backward, Keep, Saved, Tape
from outsize.ops.batch import Batch
from outsize.ops.compute import null_compute
from outsize.ops.given_rows import replace_rows
from outsize.ops.lookup import request_rows
from outsize.ops.training_store import TrainingStore
from outsize.planning.training_plan import ActivationPolicy
from outsize.runtime.backends import Backend, GpuBackend
from outsize.runtime.executor import Executor
from outsize.training.activation_offload import ActivationOffload
from outsize.training.micro_batch import Logprobs, MicroBatch
from outsize.training.model_state import ModelState

# A loss, as its slope in the log-probability of each of an example's labels. It is given the
# example, and a function that computes those log-probabilities, which costs a pass over the head.
Loss = Callable[[Any, Callable[[], Logprobs]], Iterable[float]]
Progress = Callable[[float], None]  # Gets the share that is done. It may raise, to stop the work.


class Step:
    """The passes of one step, real or dry. `progress` is called only where nothing is held."""

    def __init__(
        self,
        model: Model,
        policy: ActivationPolicy,
        state: ModelState,
        backend: Backend,
        heap: Heap,
        kv: KVPages,
        progress: Progress = lambda share: None,
    ) -> None:
        self.model, self.state, self._kernels = model, state, backend.compute.kernels
        self.offload = ActivationOffload(state, heap, self._kernels)  # The last pass's.
        self._policy, self._backend, self._heap, self._progress = policy, backend, heap, progress
        self._store = TrainingStore(state, heap, kv)
        self._blocks_done = self._blocks_due = 0
        heap.rows = policy.pass_tokens

    def score(self, passes: Sequence[MicroBatch]) -> list[Logprobs]:
        """For each example, with no gradient."""
        self._begin(len(passes))
        executor, logprobs = Executor(self.model, self._backend, self._store), []
        for each in passes:
            hidden = executor.forward(each.batch, before_block=self._advance).values
            logprobs += each.split(self._head(each, hidden))
            del hidden
        return logprobs

    def accumulate(
        self,
        passes: Sequence[MicroBatch],
        loss: Loss,
        on_updated: Callable[[], None] = lambda: None,
        on_complete: Callable[[int], None] = lambda block: None,
    ) -> list[Logprobs]:
        """As `score`, and leaves the loss's gradients in RAM's tier. It says when the last update
        is whole, and from which block on the gradients are complete on the device."""
        state, logprobs = self.state, []
        self._begin(2 * len(passes))
        for each in passes:
            state.last_pass = each is passes[-1]
            self.offload = ActivationOffload(state, self._heap, self._kernels)
            hidden, tapes = self._forward(each.batch)
            gradient: Tensor | None = self._heap.take(*hidden.shape)
            weights = self._label_weights(each, hidden, loss)
            logprobs += each.split(self._head(each, hidden, gradient, weights))
            del hidden
            if each is passes[0]:
                state.finish_update()
                on_updated()
            while gradient is not None:
                self._advance()
                state.turn = self.model.turns[len(tapes) - 2] if len(tapes) > 1 else 0
                gradient = tapes.pop()().backward(gradient)
                if state.last_pass and state.offloads:
                    state.device.flush()
                if state.last_pass:
                    on_complete(len(tapes) - 1)
            del tapes
            state.turn = 0
            self.offload.close()
        state.complete_gradients()
        return logprobs

    def _begin(self, sweeps: int) -> None:
        self._blocks_done, self._blocks_due = 0, sweeps * (len(self.model.blocks) + 1)
        self.state.begin_passes()

    def _advance(self, blocks: int = 1) -> None:
        self._progress(self._blocks_done / self._blocks_due)
        self._blocks_done += blocks

    def _forward(self, batch: Batch) -> tuple[Tensor, list[Callable[[], Tape]]]:
        """Also gives a way to get the tape of the embedding, and of each block."""
        model, policy = self.model, self._policy
        starts = [segment.start for segment in batch.segments]
        ops = self._backend.ops(self._store, batch.adapters)
        request_rows(ops, model.tables, batch)
        new_tape = partial(Tape, Backward(ops, batch.bounds, starts))
        tape = new_tape(_in_memory)
        hidden = tape.dispatch(replace_rows, model.embed(tape, batch), batch, self._backend.put)
        hidden = tape.end(model.expand(tape, hidden, batch))
        tapes: list[Callable[[], Tape]] = [partial(_same, tape)]
        for place, block in enumerate(model.blocks):
            self._advance()
            kept = place >= len(model.blocks) - policy.kept_blocks
            keep: Keep = self.offload.save if policy.spill and not kept else _in_memory
            wanted = tape.wanted
            if policy.recompute and not kept:
                saved, tape = keep(hidden), new_tape(_nowhere)
                tapes.append(partial(_recompute, new_tape, block, batch, saved, wanted, tape))
                del saved
            else:
                tapes.append(partial(_same, tape := new_tape(keep)))
            hidden = tape.end(block(tape, tape.begin(hidden, wanted), batch))
        return hidden, tapes

    def _label_weights(self, each: MicroBatch, hidden: Tensor, loss: Loss) -> list[float]:
        """The kernels take the gradient of the sum of each label's -weight * logprob."""
        scores = cache(lambda: each.split(self._head(each, hidden)))

        def logprobs(place: int) -> Logprobs:
            return scores()[place]

        examples = enumerate(each.examples)
        return [-slope for n, example in examples for slope in loss(example, partial(logprobs, n))]

    def _head(
        self,
        each: MicroBatch,
        hidden: Tensor,
        gradient: Tensor | None = None,
        weights: Sequence[float] = (),
    ) -> list[float]:
        """Logits are made for trained rows only, a chunk at a time. Fills `gradient` if given."""
        kernels, width = self._kernels, hidden.shape[1]

        def chunk(edges: list[int]) -> list[float]:
            own = slice(edges[0], edges[-1])
            rows, labels, places = each.rows[own], each.labels[own], range(own.stop - own.start)
            ops = self._backend.ops(self._store, [each.batch.adapters[row] for row in rows])
            backward = Backward(ops, [edge - own.start for edge in edges], ())
            chosen = self._heap.take(len(rows), width)
            kernels.copy_rows(chosen.data_ptr(), places, hidden.data_ptr(), rows, width)
            tape = Tape(backward, _in_memory)
            logits = tape.end(self.model.head(tape, tape.begin(chosen, wanted=True)))
            logprobs = backward.label_logprobs(logits, labels)
            if gradient is not None:
                part = tape.backward(backward.loss(logits, labels, weights[own]))
                assert part is not None
                kernels.copy_rows(gradient.data_ptr(), rows, part.data_ptr(), places, width)
            return logprobs

        if gradient is not None:
            kernels.copy(gradient.data_ptr(), 0, gradient.nbytes)
        logprobs: list[float] = []
        self._heap.rows = self._policy.head_rows
        for edges in each.chunks(self._policy.head_rows):
            self._advance(0)
            logprobs += chunk(edges)
        self._heap.rows = self._policy.pass_tokens
        return logprobs


def null_backend(on_gpu: bool) -> Backend:
    """For dry runs."""
    return GpuBackend(null_compute(on_gpu), None, dynamic=False, replays=False)


def _recompute(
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
