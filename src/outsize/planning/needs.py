"""What a model asks of memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from outsize._native import GROUP_COLUMNS
from outsize.formats.layouts import Format
from outsize.memory.arena import footprint
from outsize.memory.kv import KVCache, PageLayout, group_windows
from outsize.memory.pin_order import PinOrder
from outsize.memory.ring import ring_bytes
from outsize.memory.workspace import allocation_bytes
from outsize.models.draft_layer import DraftLayer
from outsize.models.model import Model
from outsize.options.training import MAX_RANK
from outsize.system.sizes import round_up

# The head makes logits for at least this many rows in one pass over its weights.
MIN_HEAD_ROWS = 4


@dataclass(frozen=True)
class Needs:
    """The sizes from which a model's memory is planned."""

    context: int
    pins: PinOrder
    kv: PageLayout
    hidden_bytes: int  # These three are for one token.
    block_bytes: int
    head_bytes: int
    adapters: Sequence[int]  # The size of each.
    expert_use: float  # The share of the experts that a token needs.
    inbox_bytes: int = 0  # For each token of the largest step, at the end of the workspace.
    adapted_experts: int = 0  # The bytes of all adapters' blocks for experts, which can stream.
    bidirectional: bool = False  # Whether a step must hold the whole of a sequence.

    @classmethod
    def of(
        cls,
        model: Model,
        kv_format: Format,
        adapters: Sequence[int] = (),
        draft: Model | None = None,
        gpu: bool = False,
        whole: Model | None = None,
    ) -> "Needs":
        """A `draft` takes turns on the workspace, and has its keys and values in the same pages.
        A shard groups its layers as the `whole` model does, so that ranks can share page tables."""
        models = list(filter(None, [model, draft]))
        sizings = [each.sizing for each in models]
        traces = [ops for each in sizings for ops in (each.embedding, *each.blocks)]
        pins = model.pins
        if isinstance(draft, DraftLayer):
            traces, pins = [*traces, draft.entry(model)], model.pins_with_head
        block_bytes = max(ops.peak + gpu * ops.prepared_bytes for ops in traces)
        head_bytes = max(each.head.peak + gpu * each.head.prepared_bytes for each in sizings)
        if gpu:  # There quantised matmuls take fp32, and adapters and sampling need room too.
            rotated = [w.shape[1] for each in models for w, _ in each.kinds if w.format.rotated]
            scratch = 4 * round_up(max([*rotated, MAX_RANK * bool(adapters)]), GROUP_COLUMNS)
            block_bytes, head_bytes = (
                block_bytes + scratch,
                head_bytes + max(scratch, allocation_bytes(8)),
            )
        windows = group_windows(_caches(whole or model), model.context)
        return cls(
            model.context,
            pins,
            PageLayout(_caches(*models), kv_format, windows=windows),
            allocation_bytes(4 * max(each.residual_size for each in models)),
            block_bytes,
            head_bytes,
            [footprint(size) for size in adapters],
            _expert_use(model, pins),
            bidirectional=model.bidirectional,
        )

    def for_models(self, *models: Model | None) -> "Needs":
        layout = PageLayout(_caches(*models), self.kv.format, windows=self.kv.groups.windows)
        return replace(self, kv=layout)

    def head_rows(self, step_tokens: int) -> int:
        """How many rows of logits fit the room that the blocks need anyway."""
        return max(MIN_HEAD_ROWS, step_tokens * self.block_bytes // self.head_bytes)

    def workspace_bytes(self, tokens: int, head_rows: int) -> int:
        peak = max(tokens * self.block_bytes, head_rows * self.head_bytes)
        return footprint(tokens * self.hidden_bytes + peak)

    def full_workspace_bytes(self, step_tokens: int) -> int:
        inbox = footprint(step_tokens * self.inbox_bytes)
        return self.workspace_bytes(step_tokens, self.head_rows(step_tokens)) + inbox

    def least_bytes(self, step_tokens: int, ring_slots: int) -> int:
        """For the weights and the activations, if as much as possible streams."""
        streaming = self.pins.required_bytes + ring_bytes(ring_slots, self.pins.slot_bytes)
        return min(self.pins.total_bytes, streaming) + self.full_workspace_bytes(step_tokens)

    def kv_bytes(self, tokens: int) -> int:
        return footprint(self.kv_pages(tokens) * self.kv.page_bytes)

    def kv_pages(self, tokens: int) -> int:
        """For one sequence."""
        return self.kv.groups.pages_for(tokens)


def _expert_use(model: Model, pins: PinOrder) -> float:
    experts = pins.experts
    return min(1, model.use(experts.matrices[0][0]) * experts.mean_uses) if experts.count else 0


def _caches(*models: Model | None) -> list[KVCache]:
    return [cache for each in models if each for cache in each.caches]
