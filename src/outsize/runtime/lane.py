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
from outsize.runtime.executor import Executor


class Lane:
    """A second executor, with a thread, a GPU stream and a workspace of its own. It is for a dense
    model that is all on the GPU, so that leasing changes nothing."""

    def __init__(
        self, model: Model, backend: GpuBackend, store: Store, needs: Needs, tokens: int
    ) -> None:
        workspace = Workspace(size := needs.full_workspace_bytes(tokens), backend.space)
        workspace.resize(size)
        own = Store(store.weights, workspace, store.kv, adapters=store.adapters)
        self._executor = Executor(model, backend, own, needs.head_rows(tokens))
        self._bus, self._stream = backend.space, backend.device.stream()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="outsize-lane")

    def start(self, batch: Batch, scored: Sequence[int], draws: Draws) -> Future[Scores]:
        """The last batch's scores must have been read."""

        def run() -> Scores:
            with self._bus.computing_on(self._stream):
                return self._executor.logits(self._executor.forward(batch), scored, draws)

        return self._thread.submit(run)

    def close(self) -> None:
        self._thread.shutdown()
        self._stream.mark().wait()
