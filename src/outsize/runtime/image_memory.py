"""Where a served model's images get their memory, and its tower in that memory."""

from collections.abc import Callable, Sequence

import torch

from outsize._native import PAGE_TOKENS
from outsize.checkpoint import in_place
from outsize.errors import InputError, ModelError
from outsize.memory.arena import footprint
from outsize.memory.image_rows import ImageRows
from outsize.memory.pool import Pool
from outsize.models.vision.tower import Tile
from outsize.planning.images import ImageRoom, more_ram
from outsize.planning.plan import Plan
from outsize.runtime.backends import GpuBackend
from outsize.runtime.model_planner import ModelPlanner
from outsize.runtime.runner import Runner
from outsize.runtime.tower_runner import CpuTower, GpuTower, TowerRunner
from outsize.runtime.vision import Vision
from outsize.system.sizes import MIB, ceil_div, format_size

# The shares of a pool that idle rows may have: from weights that stream anyway, or of spare room.
STREAMING_SHARE, SPARE_SHARE = 1 / 32, 1 / 4


class ImageBudget:
    """What an image takes, and what it may borrow under a plan."""

    def __init__(self, vision: Vision, planner: ModelPlanner, plan: Plan) -> None:
        self.vision, self._plan, self._on_gpu = vision, plan, bool(plan.gpu)
        self._set_aside = planner.files.image_memory
        self.room = room = ImageRoom.of(plan, planner.needs(), self._set_aside)
        weights = vision.tower.pins.total_bytes
        # Beside a GPU, RAM holds the tower only if that leaves plenty for pixels.
        self._keeps_weights = self._on_gpu and room.free >= 2 * weights + 512 * MIB
        if self._on_gpu:
            free = room.free - in_place.BOUNCE_BYTES - weights * self._keeps_weights
            self.room = room._replace(free=free)

    def work_bytes(self, tiles: Sequence[Tile], decoding_bytes: int) -> int:
        """All the RAM that encoding an image takes."""
        tower = 0 if self._on_gpu else self.vision.pass_bytes(tiles) + in_place.BOUNCE_BYTES
        return self.own_bytes(tiles, decoding_bytes) + tower

    def own_bytes(self, tiles: Sequence[Tile], decoding_bytes: int) -> int:
        """The part of that which is not the tower's."""
        return decoding_bytes + self.vision.pixel_bytes(tiles) + self.vision.row_bytes(tiles)

    def check(self, name: str, tiles: Sequence[Tile], decoding_bytes: int, tokens: int) -> None:
        """Refuses an image that cannot be encoded for a prompt of so many tokens, even alone."""
        plan = self._plan
        resident = plan.spill.resident_pages * PAGE_TOKENS if plan.spill else tokens
        pages = plan.kv_groups.pages_for(min(tokens, resident))
        need, place = self.work_bytes(tiles, decoding_bytes), "RAM"
        lacking = self.room.lacking(need, pages)
        if self._on_gpu and (own := self.vision.pass_bytes(tiles)) - self.room.vram > lacking:
            need, lacking, place = own, own - self.room.vram, "the GPU's memory"
        if not lacking:
            return
        spilled = plan.kv_bytes(1, tokens) - pages * plan.kv_page  # More memory would hold those.
        mend = f"{ceil_div(more_ram(plan, lacking + spilled), MIB)}MiB more of --ram"
        if self._on_gpu:
            mend = f"--image-memory {ceil_div(self._set_aside + footprint(lacking), MIB)}MiB"
        raise InputError(
            f"{name} takes {format_size(need)} of {place} to encode, which is "
            f"{format_size(lacking)} more than can be spared. Scale it down, or start with {mend}."
        )


class ImageMemory(ImageBudget):
    """A client of RAM's pool, for pixels and for the rows that are being read. It joins the pool,
    and its tower is opened, only when the first image comes."""

    def __init__(self, vision: Vision, planner: ModelPlanner, runner: Runner) -> None:
        super().__init__(vision, planner, plan := runner.plan)
        self.size, self._runner, self._accelerator = 0, runner, planner.accelerator
        self._pool = Pool(max(0, self.room.free)) if plan.gpu else runner.store.pool
        self._tower: TowerRunner | None = None
        self._streams = bool(plan.streamed and not plan.gpu)
        share = STREAMING_SHARE if self._streams else SPARE_SHARE
        self.idle = ImageRows(int(share * self._pool.capacity))

    def tower(self, settle: Callable[[], None]) -> TowerRunner:
        """`settle` makes room in the model's pool, as for a step."""
        if not self._tower:
            self._tower = self._open(settle)
            self._pool.add_client(self, 0)
            self._pool.add_cache(self.idle)
            self._pool.keep_in_use(self.idle, first=self._streams)
            self._runner.resources.callback(self._close)
        return self._tower

    def settle(self) -> None:
        """For when `size` has grown. The model's own pool settles before every step and stage."""
        if self._pool is not self._runner.store.pool:
            self._pool.settle([])

    def _open(self, settle: Callable[[], None]) -> TowerRunner:
        vision, runner = self.vision, self._runner
        if not isinstance(backend := runner.backend, GpuBackend):
            return CpuTower(vision, backend, self._pool, settle)
        if self._accelerator and not self._accelerator.can_run(vision.tower):
            raise ModelError("This GPU's kernels fail their check for images. Use --device cpu.")
        runner.store.workspace.top = 0
        memory = runner.store.workspace.rest().view(torch.uint8)
        return GpuTower(vision, backend, memory, self._keeps_weights)

    def _close(self) -> None:
        assert self._tower
        self._tower.close()
        self.idle.evict(0)
        for member in self, self.idle:
            self._pool.remove(member)
