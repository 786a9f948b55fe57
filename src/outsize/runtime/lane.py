"""Runs the sequences whose pages are in RAM at their own pace, beside those on the GPU.

The CPU attends, and hands the dense stages to a stream of their own, so that neither processor
waits for the other's step. The idea is DualPace's.
"""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from outsize.memory.store import Store
from outsize.memory.workspace import Workspace
from outsize.models.model import Model
from outsize.ops.batch import Batch
from outsize.planning.needs import Needs
from outsize.runtime.backends import Draws, GpuBackend, Scores
from outsize.runtime.passing import ModelPass


class Lane:
    """For a dense model that is all on the GPU, so that leasing changes nothing."""

    spilled = experts = arrangement = None

    def __init__(
        self, model: Model, backend: GpuBackend, store: Store, needs: Needs, tokens: int
    ) -> None:
        workspace, self._head_rows = needs.full_workspace_bytes(tokens), needs.head_rows(tokens)
        self.workspace, self.kv = Workspace(workspace, backend.space), store.kv
        self.workspace.resize(workspace)
        self.lease, self.lease_out_of_turn = store.lease, store.lease_out_of_turn
        self.vector, self.adapter_address = store.vector, store.adapter_address
        self._model, self._backend, self._stream = model, backend, backend.device.stream()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="outsize-lane")

    def start(self, batch: Batch, scored: Sequence[int], draws: Draws) -> Future[Scores]:
        """The last batch's scores must have been read."""

        def run() -> Scores:
            with self._backend.space.computing_on(self._stream):
                done = ModelPass(self._model, self._backend, self, self.workspace, batch)
            return done.scores(scored, self._head_rows, draws)

        return self._thread.submit(run)

    def close(self) -> None:
        self._thread.shutdown()
        self._stream.mark().wait()
