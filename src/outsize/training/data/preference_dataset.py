"""A data set of preferences, whose examples are a prompt with its rated replies."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from outsize.errors import InputError
from outsize.ops.batch import InputEmbeddings
from outsize.runtime.vision import Vision
from outsize.text.image_parts import MessageImages
from outsize.text.image_tokens import PromptImage
from outsize.training.data.dataset import TokenizedDataset
from outsize.training.data.example import Example, PromptGroup, TrainingSegment
from outsize.training.data.preference_rows import read_preferences
from outsize.training.data.shapes import TextRow

_HEADER = struct.Struct("q")  # How many of a record's sequences are those of the chosen reply.


@dataclass(frozen=True, kw_only=True)
class RatedGroup(PromptGroup):
    """A prompt with its chosen reply, its rejected reply, or both.

    A reply is one completion, unless it has several turns and the template rewrites earlier ones.
    """

    chosen: int  # How many of the completions are the chosen reply's. They come first.
    row: int = 0  # Its number in the data set.
    # The places in the prompt that a label follows. If there are any, they are its first sequence.
    prompt_rows: np.ndarray = field(default_factory=lambda: np.arange(0))
    images: Sequence[PromptImage] = ()  # type: ignore[assignment]
    embeddings: Sequence[InputEmbeddings] = ()  # type: ignore[assignment]

    @property
    def length(self) -> int:
        """Its tokens, with the prompt counted once."""
        return len(self.prompt) + sum(map(len, self.completions))

    @property
    def labels(self) -> int:
        return len(self.prompt_rows) + super().labels

    @property
    def label_counts(self) -> tuple[int, int, int]:
        """Those of the prompt, the chosen reply and the rejected reply, in the order of a pass."""
        counts = [len(rows) for rows in self.rows]
        return len(self.prompt_rows), sum(counts[: self.chosen]), sum(counts[self.chosen :])

    def segments(self) -> Iterator[TrainingSegment]:
        segments = super().segments()
        if len(rows := self.prompt_rows):
            yield next(segments)._replace(rows=rows, labels=self.prompt[rows + 1])
        yield from segments

    def with_prompt_labels(self) -> "RatedGroup":
        """With every token of the prompt's text as a label, but the first."""
        is_text = np.ones(len(self.prompt), bool)
        for image in self.images:
            is_text[image.start : image.end] = False
        return replace(self, prompt_rows=np.flatnonzero(is_text[1:]))

    def with_reply_of(self, other: "RatedGroup", max_length: int) -> "RatedGroup":
        """This prompt with another's first completion, cut at the length."""
        tokens = other.completions[0][: max_length - len(self.prompt)]
        trained = other.trained[0][: len(tokens)]
        return replace(self, completions=[tokens], trained=[trained], chosen=1)


class PreferenceDataset(TokenizedDataset):
    """The tokens of each row's replies. If `unpaired`, a row has one, and a pair is two rows."""

    def __init__(self, folder: Path, vision: Vision | None = None, unpaired: bool = False) -> None:
        super().__init__(folder, vision)
        self._unpaired = unpaired
        self.desirable = 0  # The rows that have a chosen reply.
        self.longest_prompt = self.longest_replies = 0  # In tokens.

    def groups(self, rows: Sequence[int]) -> list[RatedGroup]:
        return [replace(_grouped(*self._replies(row)), row=row) for row in rows]

    def _row(self, row: int) -> list[Example]:
        chosen, rejected = self._replies(row)
        return chosen + rejected

    def _replies(self, row: int) -> tuple[list[Example], list[Example]]:
        record = memoryview(self._record(row))
        (chosen,), examples = _HEADER.unpack_from(record), self._decoded(record[_HEADER.size :])
        return examples[:chosen], examples[chosen:]

    def _add(
        self, given: object, columns: Mapping[str, str], images: MessageImages | None
    ) -> bytes | str:
        has_template = bool(self._tokenizer.template)
        row = read_preferences(given, columns, has_template, self._unpaired, images)
        self.shapes[row.shape] += 1
        if row.dropped:
            return row.dropped
        replies, truncated = list[list[Example]](), False
        for content in row.chosen, row.rejected:
            examples, cut = self._tokenized(content) if content else ([], False)
            if content and not examples:
                return "no reply within --max-length" if cut else "a reply is empty"
            replies.append(examples)
            truncated |= cut
        chosen, rejected = replies
        if chosen and rejected:
            if _tokens(chosen) == _tokens(rejected):
                return "its replies are the same" + " within --max-length" * truncated
            if not _shared_length(chosen + rejected):
                return "its replies have no prompt in common"
            if isinstance(row.chosen, TextRow):
                _start_together(chosen[0], rejected[0])
        self.truncated += truncated
        rows = [(chosen, []), ([], rejected)] if self._unpaired else [(chosen, rejected)]
        return b"".join(self._add_replies(*each) for each in rows if any(each))

    def _add_replies(self, chosen: list[Example], rejected: list[Example]) -> bytes:
        group, (first, *others) = _grouped(chosen, rejected), chosen + rejected
        images = [image for example in (first, *others) for image in example.images]
        if any(image.end >= len(group.prompt) for image in images):
            raise InputError("a reply has an image of its own. Put the row's images in its prompt.")
        self.desirable += bool(chosen)
        self.longest_prompt = max(self.longest_prompt, len(group.prompt))
        self.longest_replies = max(self.longest_replies, group.length - len(group.prompt))
        self._count([group], group.length)
        examples = [first, *(replace(example, images=()) for example in others)]
        return self._append(examples, _HEADER.pack(len(chosen)))


def _tokens(examples: Sequence[Example]) -> list[bytes]:
    return [example.tokens.tobytes() for example in examples]


def _shared_length(examples: Sequence[Example]) -> int:
    """How many tokens they begin with alike, before any has a label."""
    count = min(int(example.trained.argmax()) for example in examples)
    starts = np.stack([example.tokens[:count] for example in examples])
    differences = np.flatnonzero((starts != starts[0]).any(axis=0))
    return int(differences[0]) if len(differences) else count


def _start_together(chosen: Example, rejected: Example) -> None:
    """A token may join the prompt's end to one reply. The other's labels then start there too, so
    that both are scored after the same text."""
    start = _shared_length([chosen, rejected])
    for example in chosen, rejected:
        example.trained[start:] = True


def _grouped(chosen: list[Example], rejected: list[Example]) -> RatedGroup:
    examples = chosen + rejected
    start = _shared_length(examples)
    return RatedGroup(
        examples[0].tokens[:start],
        [example.tokens[start:] for example in examples],
        trained=[example.trained[start:] for example in examples],
        chosen=len(chosen),
        images=examples[0].images,
    )
