"""A data set, checked and tokenized once into a temporary file, so it need not fit in memory."""

import pickle
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from outsize.errors import InputError
from outsize.models.vision.tower import Tile
from outsize.reporting.progress import log
from outsize.runtime.vision import Vision
from outsize.text.image_parts import MessageImages
from outsize.text.image_tokens import PromptImage
from outsize.training.data.disk_dataset import DiskDataset
from outsize.training.data.example import Example, PromptGroup
from outsize.training.data.masks import RowTokenizer, TokenizedRow
from outsize.training.data.row import FALSE_LABEL, FALSE_TAG
from outsize.training.data.shapes import ChatRow, TextRow, read_row
from outsize.training.data.sources import Data, describe
from outsize.training.data.token_rows import TokenRow

_TRAINED, _FIRST = 1 << 30, 1 << 29  # Flags beside a token's id.
_LENGTH = struct.Struct("q")  # A record begins with that of its tokens. Any images follow them.


@dataclass
class ImageSizes:
    """What a data set's images ask of memory."""

    count: int = 0
    tile: Tile = Tile(0, 0, 1)  # noqa: RUF009 - the largest
    decoding: int = 0  # The most bytes of one image's pixels.
    total: int = 0  # These two are bytes of files and of rows.
    largest_row: int = 0


class TokenizedDataset(DiskDataset):
    """A supervised data set: each row's tokens, with those that are trained marked."""

    def __init__(self, folder: Path, vision: Vision | None = None) -> None:
        super().__init__(folder)
        self.image_sizes, self._vision = ImageSizes(), vision
        self._images_digest = xxhash.xxh3_128()
        self.sequences = self.truncated = 0
        self.tokens = self.labels = self.inputs = self.slots = 0
        self.longest = self.largest_row = 0  # In slots.
        self.has_tools = False

    def read(
        self,
        data: Data,
        columns: Mapping[str, str],
        tokenizer: RowTokenizer,
        vocab_size: int,
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size

        def add(row: object) -> bytes | str:
            images = MessageImages(True, self._folders) if tokenizer.template.image_tokens else None
            return self._add(row, columns, images)

        self._read(data, columns, variables, add)
        if self.reasons.keys() & {FALSE_TAG, FALSE_LABEL}:
            log.warning("To learn from the bad replies too, give --method kto.")
        if self.image_sizes.count:  # A row may only name its files.
            self.source_digest += self._images_digest.hexdigest()
        if not self.rows:
            cause = f"Its first row is {self.drops[0]}." if self.drops else "It is empty."
            raise InputError(f"No row of {describe(data)} has a token to train. {cause}")

    def examples(self, rows: Sequence[int]) -> list[Example]:
        return [example for row in rows for example in self._row(row)]

    def _add(
        self, row: object, columns: Mapping[str, str], images: MessageImages | None
    ) -> bytes | str:
        """Gives the row's bytes for the digest, or why it is dropped."""
        shape, content = read_row(row, columns, bool(self._tokenizer.template), images)
        self.shapes[shape] += 1
        if isinstance(content, TextRow) and content.dropped:
            return content.dropped
        examples, truncated = self._tokenized(content)
        if not examples:
            return "no reply within --max-length" if truncated else "nothing to train"
        self.truncated += truncated
        self._count(examples, sum(len(example.tokens) for example in examples))
        return self._append(examples)

    def _tokenized(self, content: ChatRow | TextRow | TokenRow) -> TokenizedRow:
        if isinstance(content, ChatRow):
            content = content._replace(variables=self._chat_variables(content.variables))
            self.has_tools |= content.has_tools
        row = self._tokenizer.tokenize(content)
        if any(example.tokens.max() >= self._vocab_size for example in row.examples):
            raise InputError("it has a token that the model's vocabulary lacks.")
        return row

    def _count(self, examples: Sequence[Example | PromptGroup], tokens: int) -> None:
        """Adds a row to the sizes, as passes will take it."""
        slots = [example.slots for example in examples]
        self.tokens += tokens
        self.labels += sum(example.labels for example in examples)
        self.inputs += sum(example.inputs for example in examples)
        self.sequences += len(examples)
        self.slots += sum(slots)
        self.longest = max(self.longest, *slots)
        self.largest_row = max(self.largest_row, sum(slots))

    def _append(self, examples: Sequence[Example], header: bytes = b"") -> bytes:
        """Stores a row, and gives its bytes for the digest."""
        data = b""
        for example in examples:
            values = (example.tokens | example.trained * _TRAINED).astype("<i4")
            values[0] |= _FIRST
            data += values.tobytes()
        self._store(header + _LENGTH.pack(len(data)) + data + self._stored_images(examples))
        digests = b"".join(each.image.digest for example in examples for each in example.images)
        self._images_digest.update(digests)
        return header + data + np.int64(4 * self.tokens).tobytes() + digests

    def _stored_images(self, examples: Sequence[Example]) -> bytes:
        """Each is checked now, so that a damaged one is found before training starts."""
        images = {each.image: each.tiles for example in examples for each in example.images}
        if not (images and (vision := self._vision)):
            return b""
        files, sizes = {image: image.as_bytes() for image in images}, self.image_sizes
        for image, tiles in images.items():
            image.check()
            sizes.tile = max(sizes.tile, *tiles, key=lambda tile: tile.patches)
            sizes.decoding = max(sizes.decoding, image.decoding_bytes + vision.pixel_bytes(tiles))
        own = [[(files[x.image], x.tiles, x.starts) for x in each.images] for each in examples]
        size = 2 * len(data := pickle.dumps(own)) + sum(map(vision.row_bytes, images.values()))
        sizes.count, sizes.total = sizes.count + len(images), sizes.total + size
        sizes.largest_row = max(sizes.largest_row, size)
        return data

    def _row(self, row: int) -> list[Example]:
        return self._decoded(memoryview(self._record(row)))

    def _decoded(self, record: memoryview) -> list[Example]:
        end = _LENGTH.size + _LENGTH.unpack_from(record)[0]
        values = np.frombuffer(record[_LENGTH.size : end], "<i4")
        images = pickle.loads(record[end:]) if record[end:] else []
        examples = []
        for number, part in enumerate(np.split(values, np.flatnonzero(values & _FIRST)[1:])):
            own = []
            if images and self._vision:
                own = [
                    PromptImage(x, tiles, at, self._vision.processor)
                    for x, tiles, at in images[number]
                ]
            examples.append(Example(part & (_FIRST - 1), part & _TRAINED != 0, own))
        return examples
