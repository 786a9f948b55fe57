"""A Runner for one rank's shard of a model, and the messages that keep the ranks in step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from outsize.checkpoint.adapters import AdapterFolder
from outsize.errors import ModelError
from outsize.gpu.routes import find_route
from outsize.memory.adapters import Adapter
from outsize.ops.batch import Batch
from outsize.ranks.group import Ranks, Transfer
from outsize.runtime.backends import Draws, GpuBackend, Scores
from outsize.runtime.executor import Executor, HiddenStates
from outsize.runtime.runner import Runner
from outsize.runtime.shard import Shard

# The methods of a KVStore, and then of a Runner, that rank 0 may have the others repeat.
_REPEATED = {
    *("allocate", "free", "free_all", "copy", "copy_from_host"),
    *("save", "flush", "touch", "restore", "finish_restore"),
    *("load_self_draft", "unload_self_draft", "set_drafting"),
}


class _Replicas(NamedTuple):
    """The other ranks' counterparts of one of rank 0's objects: a KVStore, or else the Runner."""

    ranks: Ranks
    calls: list[Any]  # Those that are yet to be sent, for all objects.
    store: int | None = None
    before_waiting: Callable[[], None] = lambda: None  # They may be waiting for rank 0.

    def repeat(self, method: str, *arguments: Any) -> None:
        if self.ranks.leads:
            self.calls.append([self.store, method, arguments])

    def post(self, step: Any = None) -> list[Transfer]:
        """Starts to send the calls so far, and then a step."""
        message = {"calls": list(self.calls), "step": step}
        self.calls.clear()
        return [sent for peer in self.ranks.peers for sent in self.ranks.send_object(message, peer)]

    def send(self) -> None:
        if self.calls:
            self.before_waiting()
            self.ranks.wait(self.post())

    def results(self) -> list[Any]:
        self.send()
        return list(map(self.ranks.receive_object, self.ranks.peers))


class ShardRunner(Runner, ABC):
    """A Runner on one of several ranks. Rank 0 leads, and the others execute what it sends.

    Each rank has its own shard of the model's `q4` draft, or else drafts with the model's weights.
    """

    def __init__(self, shard: Shard, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._shard, self.ranks = shard, shard.ranks
        self._followers, self._drafting = _Replicas(self.ranks, []), False

    def synchronize(self, folders: Sequence[AdapterFolder]) -> None:
        """Agrees on what the ranks must have alike, once all have loaded."""
        self._folders, self._adapters = folders, dict[str, Adapter]()
        self._connect()

    def load_self_draft(self) -> None:
        self._followers.repeat("load_self_draft")
        if self.has_self_draft:
            super().load_self_draft()

    def unload_self_draft(self) -> None:
        self._followers.repeat("unload_self_draft")
        super().unload_self_draft()

    def set_drafting(self, drafting: bool, workspace_floor: int) -> None:
        """Says whose the next steps are."""
        if drafting != self._drafting:
            self._followers.repeat("set_drafting", drafting, workspace_floor)
        self._drafting, self.workspace_floor = drafting, workspace_floor

    def run(self, batch: Batch, scored: Sequence[int], draws: Draws = ()) -> Scores:
        self.set_drafting(False, self.workspace_floor)
        return self._checked(self._lead(batch, scored, draws))

    def run_draft(self, batch: Batch) -> Scores:
        if not self.has_self_draft:  # Any other is all on rank 0.
            return super().run_draft(batch)
        self.set_drafting(True, self.workspace_floor)
        return self._checked(self._lead(batch, range(len(batch)), ()))

    def execute(self, message: Any) -> None:
        """Does what rank 0 asks of this rank."""
        for store, method, arguments in message["calls"]:
            assert method in _REPEATED
            target = self if store is None else self.kv_stores[store]
            result = getattr(target, method)(*arguments)
            if method == "finish_restore":
                self.ranks.wait(self.ranks.send_object(result, 0))
        if message["step"]:
            self._follow(*message["step"])
        else:
            self.make_room(1, 1)  # Which starts any reads.

    def close(self) -> None:
        self.ranks.disconnect()
        super().close()

    @abstractmethod
    def _lead(self, batch: Batch, scored: Sequence[int], draws: Draws) -> Scores:
        """Rank 0's part of a step."""

    @abstractmethod
    def _follow(self, *step: Any) -> None:
        """Another rank's."""

    def _connect(self) -> None:
        """Finds the route for activations. Ranks that meet in a block are all on GPUs, or none."""
        if isinstance(backend := self._backend, GpuBackend):
            self.ranks.route = find_route(self.ranks, backend.device, backend.space)

    @contextmanager
    def _holding(self, each_token: Sequence[Adapter | None]) -> Iterator[None]:
        pool, adapters = self.store.adapters, set(filter(None, each_token))
        if arrivals := [pool.hold(adapter) for adapter in adapters]:
            self.make_room(len(each_token), 1)
        for arrival in arrivals:
            arrival.result()
        yield
        for adapter in adapters:
            pool.release(adapter)

    def _find_adapter(self, name: str) -> Adapter:
        if name not in self._adapters:
            self._adapters |= {(each := f.current()).digest.hex(): each for f in self._folders}
            if name not in self._adapters:
                raise ModelError("An adapter is not what rank 0 has. Give all the same files.")
        return self._adapters[name]

    def _uses_draft(self) -> bool:
        return self._drafting and self.draft_is_loaded

    def _run_blocks(self, batch: Batch, scored: Sequence[int]) -> tuple[Executor, HiddenStates]:
        if self._uses_draft():
            return self._draft_executor, self._forward_draft(batch)
        return self.executor, self._forward(batch, scored)

    def _checked(self, scores: Scores) -> Scores:
        """A GPU carries on after a transfer that was ended, with numbers that never came."""
        for row in scores:
            self.ranks.check()
            yield row

    def _save_scores(self) -> None:
        super()._save_scores()
        self._shard.save()
