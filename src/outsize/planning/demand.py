"""The arithmetic and the reading that a step needs, whatever machine runs it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from outsize.formats.layouts import Format
from outsize.memory.kv import EntryCache, KVCache
from outsize.memory.weight import Role
from outsize.models.model import Model

_Kind = tuple[Format, float, bool]  # With its share of the tokens, and whether it is the head.


class StepShape(NamedTuple):
    """A batch of equal sequences in one step."""

    sequences: int
    tokens: int  # For each, and then those that it has already.
    context: int

    @property
    def rows(self) -> int:
        return self.sequences * self.tokens


class Reach(NamedTuple):
    """How much of a context a query sees."""

    window: int | None = None
    ratio: int = 1  # The positions for each entry.
    chosen: int = 0  # The most entries, if it chooses them.

    @classmethod
    def of(cls, cache: KVCache) -> "Reach":
        sparse = (cache.ratio, cache.most_chosen) if isinstance(cache, EntryCache) else ()
        return cls(cache.window, *sparse)

    def seen(self, positions: float) -> float:
        return min(positions / self.ratio, self.window or self.chosen or positions)

    def read(self, step: StepShape) -> float:
        """The entries that any of a sequence's tokens see."""
        held = (min(step.context, self.window or step.context) + step.tokens) / self.ratio
        return min(held, self.chosen * step.tokens or held)


class Amount(NamedTuple):
    """The work of some kernels."""

    operations: float
    size: float  # The bytes read.


@dataclass(frozen=True)
class Demand:
    """What a model asks of a processor."""

    parameters: Counter[_Kind]
    sizes: Counter[_Kind]
    # For a query and a position, or an entry.
    attention_operations: Counter[Reach]
    attention_bytes: Counter[Reach]
    activation_bytes: int  # That one token's pass writes.
    blocks: int
    state_floats: int

    @classmethod
    def of(cls, model: Model, kv_format: Format) -> "Demand":
        parameters, sizes = Counter[_Kind](), Counter[_Kind]()
        for weight, count in model.kinds:
            if use := model.use(weight):
                kind = weight.format, use, weight.role is Role.HEAD
                parameters[kind] += count * weight.uses * weight.parameters
                sizes[kind] += count * weight.uses * weight.size
        operations, reads, written = Counter[Reach](), Counter[Reach](), 0
        for block, ops in zip(model.blocks, model.sizing.blocks, strict=True):
            for cache, count in ops.attention_operations.items():
                operations[Reach.of(cache)] += count
            for cache in block.caches:
                reads[Reach.of(cache)] += cache.page_bytes(kv_format) // cache.slots
            written += ops.peak
        state = sum(cache.state_floats for cache in model.caches)
        return cls(parameters, sizes, operations, reads, written, len(model.blocks), state)

    @property
    def formats(self) -> set[Format]:
        return {format for format, _, _ in self.parameters}

    @property
    def token_bytes(self) -> float:
        """Of the weights that one token reads."""
        return sum(use * size for (_, use, _), size in self.sizes.items())

    def part(self, experts: bool) -> "Demand":
        """With only the matmuls of the experts, or only the others."""
        kinds = [kind for kind in self.parameters if (kind[1] < 1) == experts]
        parameters, sizes = (
            Counter({k: x[k] for k in kinds}) for x in (self.parameters, self.sizes)
        )
        return replace(self, parameters=parameters, sizes=sizes)

    def matmuls(self, step: StepShape) -> Iterator[tuple[Format, Amount]]:
        for (format, use, is_head), count in self.parameters.items():
            rows = step.sequences if is_head else step.rows * use
            chance = 1 - (1 - use) ** step.rows
            yield format, Amount(2 * rows * count, chance * self.sizes[format, use, is_head])

    def attention(self, step: StepShape) -> Amount:
        operations = 6.0 * step.rows * self.state_floats
        size = 8.0 * step.sequences * self.state_floats
        for reach, each in self.attention_operations.items():
            operations += step.rows * each * reach.seen(step.context + (step.tokens + 1) / 2)
            size += step.sequences * self.attention_bytes[reach] * reach.read(step)
        return Amount(operations, size)
