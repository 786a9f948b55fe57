"""Divides a step's sequences into passes through the model. The division changes no bit."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import pairwise

from outsize._native import PAGE_TOKENS
from outsize.gpu.interface import BLOCK_TOKENS
from outsize.ops.batch import Batch, Segment
from outsize.planning.training import pass_starts
from outsize.training.data.example import Example, PromptGroup


class Pass:
    """Whole sequences, end to end. `rows` are the places whose next token is trained."""

    def __init__(self, examples: Sequence[Example | PromptGroup]) -> None:
        self.rows: list[int] = []
        self.labels: list[int] = []
        self.label_bounds = [0]  # Where each sequence's labels begin, and then their end.
        segments, tokens, page = [], 0, 0
        for example in examples:
            pages = range(page, page := page + example.slots // PAGE_TOKENS)
            for inputs, start, rows, labels in example.segments():
                self.rows += (rows + tokens).tolist()
                self.labels += labels.tolist()
                self.label_bounds += [len(self.labels)] * bool(len(labels))
                segments.append(Segment(inputs.tolist(), start, pages))
                tokens += len(inputs)
        self.batch = Batch(segments)

    def chunks(self, size: int) -> Iterator[list[int]]:
        """The edges of the blocks of labels in each chunk of at most `size`."""
        pairs, step = pairwise(self.label_bounds), min(size, BLOCK_TOKENS)
        edges = [0]
        for end in (
            min(at + step, last) for first, last in pairs for at in range(first, last, step)
        ):
            if end - edges[0] > size:
                yield edges
                edges = [edges[-1]]
            edges.append(end)
        yield edges


def divide(examples: Sequence[Example | PromptGroup], most_slots: int) -> list[Pass]:
    """In order, into as few passes as fit, and as evenly as may be."""
    slots = [example.slots for example in examples]
    limits, fewest = range(max(slots), most_slots + 1), len(pass_starts(slots, most_slots))
    least = bisect_left(limits, True, key=lambda limit: len(pass_starts(slots, limit)) == fewest)
    firsts = pass_starts(slots, limits[least])
    return [Pass(examples[a:b]) for a, b in zip(firsts, [*firsts[1:], None], strict=True)]
