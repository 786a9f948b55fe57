"""What a model asks of memory."""

from collections.abc import Sequence
from dataclasses import dataclass

from outsize._native import PAGE_TOKENS
from outsize.formats.layouts import Format
from outsize.memory.arena import footprint
from outsize.memory.kv import PageLayout
from outsize.memory.store import PinOrder
from outsize.memory.workspace import allocation_bytes
from outsize.models.model import Model
from outsize.ops.batch import Batch, Segment
from outsize.ops.sizing import SizingOps
from outsize.sizes import ceil_div

# The head makes logits for at least this many rows in one pass over its weights.
MIN_HEAD_ROWS = 4


@dataclass(frozen=True)
class Needs:
    context: int
    pins: PinOrder
    kv: PageLayout
    hidden_bytes: int  # These three are for one token.
    block_bytes: int
    head_bytes: int
    adapters: Sequence[int]  # The size of each.
    expert_use: float  # The share of the experts that a token needs.

    @classmethod
    def of(
        cls,
        model: Model,
        kv_format: Format,
        adapters: Sequence[int] = (),
        draft: Model | None = None,
    ) -> "Needs":
        """A `draft` takes turns on the workspace, and has its keys and values in the same pages."""
        batch, models = Batch([Segment([0], 0, [0])]), list(filter(None, [model, draft]))
        block_bytes = head_bytes = 0
        for each in models:
            embedding, head = SizingOps(), SizingOps()
            hidden = each.embed(embedding, batch)
            block_bytes = max(block_bytes, embedding.peak)
            for block in each.blocks:
                block(ops := SizingOps(), hidden, batch)
                block_bytes = max(block_bytes, ops.peak)
            head.log_softmax(each.head(head, head.take(*hidden.shape)))
            head_bytes = max(head_bytes, head.peak)
        return cls(
            model.context,
            pins := PinOrder(model.weights),
            PageLayout([block.cache for each in models for block in each.blocks], kv_format),
            allocation_bytes(4 * max(each.hidden_size for each in models)),
            block_bytes,
            head_bytes,
            [footprint(size) for size in adapters],
            model.use(pins.experts.matrices[0][0]) if model.mixtures else 0,
        )

    def head_rows(self, step_tokens: int) -> int:
        """How many rows of logits fit the room that the blocks need anyway."""
        return max(MIN_HEAD_ROWS, step_tokens * self.block_bytes // self.head_bytes)

    def workspace_bytes(self, tokens: int, head_rows: int) -> int:
        peak = max(tokens * self.block_bytes, head_rows * self.head_bytes)
        return footprint(tokens * self.hidden_bytes + peak)

    def full_workspace_bytes(self, step_tokens: int) -> int:
        return self.workspace_bytes(step_tokens, self.head_rows(step_tokens))

    def kv_bytes(self, tokens: int) -> int:
        return footprint(ceil_div(tokens, PAGE_TOKENS) * self.kv.page_bytes)
