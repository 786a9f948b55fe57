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
from outsize.ops.eager import EagerOps
from outsize.ops.given_rows import replace_rows
from outsize.ops.lookup import request_rows
from outsize.ops.training_store import TrainingStore
from outsize.planning.training_plan import ActivationPolicy
from outsize.runtime.backends import Backend, GpuBackend
from outsize.runtime.executor import Executor
from outsize.training.activation_offload import ActivationOffload
from outsize.training.distillation import Distillation
from outsize.training.labels import score_labels
from outsize.training.load_balancing import BalancingTape, ExpertLoad, LoadBalancing
from outsize.training.micro_batch import Logprobs, MicroBatch
from outsize.training.model_state import ModelState

# A loss, as its slope in the log-probability of each of an example's labels. It is given the
# example, and a function that computes those log-probabilities, which costs a pass over the head.
LabelLoss = Callable[[Any, Callable[[], Logprobs]], Iterable[float]]
Loss = LabelLoss | Distillation
# From the logits of some of a pass's trained rows, their labels' scores and any gradient.
ChunkLoss = Callable[[EagerOps, Tensor, range], tuple[list[float], Tensor | None]]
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
        balancing: LoadBalancing | None = None,
    ) -> None:
        self.model, self.state, self._kernels = model, state, backend.compute.kernels
        self.offload = ActivationOffload(state, heap, self._kernels)  # The last pass's.
        self._policy, self._backend, self._heap, self._progress = policy, backend, heap, progress
        self._store, self._balancing = TrainingStore(state, heap, kv), balancing
        self._blocks_done = self._blocks_due = 0
        heap.rows = policy.pass_tokens

    def score(
        self, passes: Sequence[MicroBatch], distillation: Distillation | None = None
    ) -> list[Logprobs]:
        """For each example, with no gradient. A `distillation` gives scores of its own."""
        self._begin(len(passes), 1, distillation)
        executor, logprobs = Executor(self.model, self._backend, self._store), []
        for each in passes:
            taught = self._teach(each, distillation) if distillation else None
            hidden = executor.forward(each.batch, before_block=self._advance).values
            logprobs += self._head(each, hidden, taught or partial(score_labels, each, None))
            del hidden, taught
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
        self._begin(len(passes), 2, loss)
        for each in passes:
            state.last_pass = each is passes[-1]
            self.offload = ActivationOffload(state, self._heap, self._kernels)
            if isinstance(loss, Distillation):  # First, while the heap is empty.
                chunk_loss = self._teach(each, loss)
            hidden, tapes = self._forward(each.batch)
            gradient: Tensor | None = self._heap.take(*hidden.shape)
            if not isinstance(loss, Distillation):
                chunk_loss = self._weigh_labels(each, hidden, loss)
            logprobs += self._head(each, hidden, chunk_loss, gradient)
            del hidden, chunk_loss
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

    def _begin(self, passes: int, sweeps: int, loss: Loss | None) -> None:
        blocks = sweeps * (len(self.model.blocks) + 1)
        blocks += len(loss.teacher.blocks) if isinstance(loss, Distillation) else 0
        self._blocks_done, self._blocks_due = 0, passes * blocks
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
        backward = Backward(ops, batch.bounds, starts)
        load = self._balancing and ExpertLoad(self._balancing, batch, model.moe_layers[0])
        new_tape = partial(BalancingTape, load, backward) if load else partial(Tape, backward)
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
        if load:
            load.finish()
        return hidden, tapes

    def _teach(self, each: MicroBatch, loss: Distillation) -> ChunkLoss:
        """Runs the teacher's blocks. Only their result is kept, and its head runs in chunks."""
        executor = Executor(loss.teacher, self._backend, self._store)
        adapter = self.state.reference_adapter
        batch = MicroBatch(each.examples, adapter).batch
        hidden = executor.forward(batch, before_block=self._advance).values

        def chunk_loss(ops: EagerOps, logits: Tensor, rows: range) -> tuple[list[float], Tensor]:
            own = each.rows[rows.start : rows.stop]
            taught = loss.teacher.head(
                executor.ops([adapter] * len(own)), _gather(ops, hidden, own)
            )
            return loss.of_logits(ops, logits, taught)

        return chunk_loss

    def _weigh_labels(self, each: MicroBatch, hidden: Tensor, loss: LabelLoss) -> ChunkLoss:
        scores = cache(lambda: self._head(each, hidden, partial(score_labels, each, None)))

        def logprobs(place: int) -> Logprobs:
            return scores()[place]

        examples = enumerate(each.examples)
        slopes = [slope for n, example in examples for slope in loss(example, partial(logprobs, n))]
        assert len(slopes) == len(each.labels)
        return partial(score_labels, each, [-slope for slope in slopes])

    def _head(
        self, each: MicroBatch, hidden: Tensor, loss: ChunkLoss, gradient: Tensor | None = None
    ) -> list[Logprobs]:
        """Logits are made for trained rows only, a chunk at a time. Fills `gradient` if given."""

        def chunk(edges: list[int]) -> list[float]:
            own, rows = range(edges[0], edges[-1]), each.rows[edges[0] : edges[-1]]
            ops = self._backend.ops(self._store, [each.batch.adapters[row] for row in rows])
            tape = Tape(Backward(ops, [edge - own.start for edge in edges], ()), _in_memory)
            chosen = tape.begin(_gather(ops, hidden, rows), wanted=True)
            scores, slopes = loss(ops, tape.end(self.model.head(tape, chosen)), own)
            if gradient is not None:
                assert slopes is not None
                part = tape.backward(slopes)
                assert part is not None
                ops.copy_rows(gradient, rows, part, range(len(rows)))
            return scores

        if gradient is not None:
            self._kernels.copy(gradient.data_ptr(), 0, gradient.nbytes)
        scores: list[float] = []
        self._heap.rows = self._policy.head_rows
        for edges in each.chunks(self._policy.head_rows):
            self._advance(0)
            scores += chunk(edges)
        self._heap.rows = self._policy.pass_tokens
        return each.split(scores)


def null_backend(on_gpu: bool) -> Backend:
    """For dry runs."""
    return GpuBackend(null_compute(on_gpu), None, dynamic=False, replays=False)


def _gather(ops: EagerOps, x: Tensor, rows: Sequence[int]) -> Tensor:
    ops.copy_rows(out := ops.take(len(rows), x.shape[1]), range(len(rows)), x, rows)
    return out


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
