"""Divides a process's budgets among the models that it serves.

Those on the CPU share one pool, and each is planned as if it had all of that. A GPU's buffers
cannot shrink, so each model there has a part of its memory, and of RAM, for as long as it is open.
"""

from collections.abc import Sequence

from outsize.memory import arena, usage
from outsize.memory.pool import Pool, fair_shares
from outsize.planning import planner as planning
from outsize.planning.images import ImageRoom
from outsize.planning.plan import Share
from outsize.runtime.loading import prepare
from outsize.runtime.model_planner import ModelPlanner
from outsize.runtime.runner import Runner
from outsize.system.sizes import GIB, MIB

MODEL_BYTES = 16 * MIB  # For each further model's recorded steps, caches of text and stacks.
KV_BYTES = GIB  # With a quarter of its weights, what a model on a GPU asks for beyond them.


class SharedBudget:
    """What each model has been given. `divide` comes before the first is planned, `begin` once that
    is loaded, and then `assign` for each other one."""

    def __init__(self) -> None:
        self.pool, self.ram = Pool(0), 0
        self.trainer_bytes = 0  # The part of the pool that the first model's trainer may take.
        self._own: dict[ModelPlanner, int] = {}  # RAM outside the pool.
        self._vram: dict[ModelPlanner, int] = {}
        self._gpu_ram: dict[ModelPlanner, int] = {}
        self._all_vram: int | None = None
        self._most = 0  # Caches have addresses for no more than the pool's first capacity.

    @property
    def vram_left(self) -> int | None:
        """None if no model has had a GPU."""
        return self._all_vram and self._all_vram - sum(self._vram.values())

    def divide(self, first: ModelPlanner, others: Sequence[ModelPlanner]) -> None:
        """Has the first leave room for the others, which are prepared now, while memory is free."""
        planners = [first, *others]
        self._own = {each: overhead(each) for each in others}
        if on_gpu := [each for each in planners if each.accelerator]:
            assert on_gpu[0].accelerator
            self._all_vram = on_gpu[0].accelerator.vram
            parts = _parts(self._all_vram, list(map(_wanted, on_gpu)))
            self._vram = dict(zip(on_gpu, parts, strict=True))
        if not others:
            return
        budget = first.files.budget()
        room = budget.ram - budget.process_bytes - planning.RESERVE_BYTES - budget.reserve
        room = max(0, room - sum(self._own.values()))
        on_cpu = sum(_wanted(each) for each in planners if not each.accelerator)
        beyond = [max(0, _wanted(each) - self._vram[each]) + KV_BYTES for each in on_gpu]
        self.pool.capacity, *parts = _parts(room, [max(on_cpu, KV_BYTES), *beyond])
        self._gpu_ram = dict(zip(on_gpu, parts, strict=True))
        for each in planners:
            reserve = sum(self._own.values()) + room - self._gpu_ram.get(each, self.pool.capacity)
            each.share = Share(reserve, self._vram.get(each), len(planners))
        for each in others:
            prepare(each)

    def begin(self, first: ModelPlanner, runner: Runner) -> None:
        self.ram = runner.plan.ram
        if not runner.plan.gpu:
            self.pool, self.trainer_bytes = runner.store.pool, first.trainer.ram
        elif not (self._own or first.files.vision):  # Images may take all that is spare.
            self.pool.capacity = ImageRoom.of(runner.plan, first.needs(), 0).free
        self._most = self.pool.capacity + self._gpu_ram.get(first, 0)

    def assign(self, planner: ModelPlanner) -> None:
        """Gives a model its share. One that `divide` did not know takes that from the pool."""
        if planner not in self._own:
            self._own[planner] = overhead(planner)
            self.pool.capacity -= self._own[planner]
            if gpu := planner.accelerator:
                self._all_vram = self._all_vram or gpu.vram
                self._vram[planner] = vram = self.vram_left or 0
                wanted = max(0, _wanted(planner) - vram) + KV_BYTES
                self._gpu_ram[planner] = min(wanted, self.pool.capacity // 2)
                self.pool.capacity -= self._gpu_ram[planner]
        room = self._gpu_ram.get(planner, self.pool.capacity - self.trainer_bytes)
        planner.share = Share(0, self._vram.get(planner), len(self._own) + 1, self.ram, room)

    def release(self, planner: ModelPlanner) -> None:
        """For a model that is closed."""
        self._vram.pop(planner, None)
        self.give_back(self._own.pop(planner, 0) + self._gpu_ram.pop(planner, 0))

    def give_back(self, size: int) -> None:
        self.pool.capacity = min(self._most, self.pool.capacity + size)


def overhead(planner: ModelPlanner) -> int:
    """The RAM outside the pool that a further model will take once it is loaded."""
    files, options = planner.files, planner.files.options
    threads = options.processor.threads * (planning.THREAD_BYTES + planning.ADAPTER_THREAD_BYTES)
    return MODEL_BYTES + threads + files.budget().reserve - options.reserve - files.image_memory


def unpooled_bytes() -> int:
    """What the process holds in its heap and libraries. Reads that land meanwhile count too."""
    pooled = arena.resident_bytes()
    return usage.process_bytes() - pooled


def _wanted(planner: ModelPlanner) -> int:
    return planner.files.model.total_held(lambda weight: weight.size) * 5 // 4 + KV_BYTES


def _parts(total: int, wants: Sequence[int]) -> list[int]:
    """Fair shares, with what is then left in proportion to them."""
    shares = fair_shares(total, wants, [1] * len(wants))
    return [share * total // max(1, sum(shares)) for share in shares]
