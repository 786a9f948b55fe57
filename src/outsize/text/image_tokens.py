"""The tokens that stand for images in a prompt. They follow from each image's size alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from outsize.errors import ContextError, InputError, ModelError
from outsize.models.vision.processor import ImageProcessor
from outsize.models.vision.tower import Tile
from outsize.ops.batch import Grid, InputEmbeddings
from outsize.reporting.progress import log
from outsize.text.images import InputImage
from outsize.text.tokenizer import Tokenizer


@dataclass(frozen=True, eq=False)
class PromptImage:
    """An image in a prompt. Each of its tiles has a run of tokens, from one of `starts`."""

    image: InputImage
    tiles: Sequence[Tile]
    starts: Sequence[int]
    processor: ImageProcessor

    @property
    def start(self) -> int:
        return self.starts[0]

    @property
    def end(self) -> int:
        return self.starts[-1] + self.tiles[-1].tokens

    @property
    def tokens(self) -> int:
        return sum(tile.tokens for tile in self.tiles)

    @property
    def grids(self) -> list[Grid]:
        """For a model whose RoPE places its tokens by row and column."""
        pairs = zip(self.starts, self.tiles, strict=True) if self.processor.uses_grids else ()
        return [Grid(start, tile.rows, tile.columns) for start, tile in pairs]

    @property
    def spans(self) -> list[range]:
        """The runs of its tokens that all see one another, and so must be read in one step."""
        pairs = zip(self.starts, self.tiles, strict=True) if self.processor.bidirectional else ()
        return [range(start, start + tile.tokens) for start, tile in pairs]

    def embeddings(self, rows: Tensor) -> list[InputEmbeddings]:
        """From the rows of all its tiles, end to end."""
        parts = rows.split([tile.tokens for tile in self.tiles])
        return [
            InputEmbeddings(start, own, self.image.digest, False, self.processor.bidirectional)
            for start, own in zip(self.starts, parts, strict=True)
        ]


class ImageTokens:
    """Widens each image's placeholder in two steps: as text, and then as tokens."""

    def __init__(self, processor: ImageProcessor, tokenizer: Tokenizer) -> None:
        self.processor, self._tokenizer = processor, tokenizer
        self.spellings = {processor.placeholder, processor.token}
        (self._id,) = tokenizer.ids_of([processor.token])

    @classmethod
    def of(cls, processor: ImageProcessor, tokenizer: Tokenizer) -> Self | None:
        """None if the two do not belong together."""
        if processor.token not in tokenizer.added:
            log.warning("This model will take no images. Its tokenizer lacks %s.", processor.token)
            return None
        return cls(processor, tokenizer)

    def in_text(self, text: str, images: Sequence[InputImage]) -> str:
        """With each placeholder replaced by what frames that image's tiles."""
        placeholder = self.processor.placeholder
        first, *others = text.split(placeholder)
        if len(others) != len(images):
            raise InputError(
                f"There are {len(images)} images, but the prompt has {placeholder} "
                f"{len(others)} times. It needs one for each."
            )
        frames = (self.processor.layout(*image.size).text for image in images)
        return first + "".join(frame + rest for frame, rest in zip(frames, others, strict=True))

    def place(
        self, tokens: Sequence[int], images: Sequence[InputImage]
    ) -> tuple[list[int], list[PromptImage]]:
        """For the tokens of such a text, or of its start: how often each is to be repeated, and
        where that puts the images that it has whole."""
        repeats, placed, position, tiles = [1] * len(tokens), [], 0, self._tiles(images)
        starts: list[int] = []
        for place, token in enumerate(tokens):
            if token == self._id and (found := next(tiles, None)):
                image, own = found
                repeats[place], starts = own[len(starts)].tokens, [*starts, position]
                if len(starts) == len(own):
                    placed.append(PromptImage(image, own, starts, self.processor))
                    starts = []
            position += repeats[place]
        return repeats, placed

    def in_tokens(
        self, tokens: Sequence[int], images: Sequence[InputImage]
    ) -> tuple[list[int], list[PromptImage]]:
        """A prompt's tokens, with one for each row of its images."""
        repeats, placed = self.place(tokens, images)
        if len(placed) < len(images):
            raise ModelError(f"The tokenizer does not keep {self.processor.token} as one token.")
        if (limit := self._tokenizer.limit) and (count := sum(repeats)) > 2 * limit:
            raise ContextError(
                f"With its images the prompt has {count} tokens, but the context holds {limit}. "
                "Send fewer images, or smaller ones.",
                *(count, limit),
            )
        return [token for token, n in zip(tokens, repeats, strict=True) for _ in range(n)], placed

    def _tiles(self, images: Sequence[InputImage]) -> Iterator[tuple[InputImage, Sequence[Tile]]]:
        """Each image with its tiles, once for each of them."""
        for image in images:
            tiles = self.processor.layout(*image.size).tiles
            yield from [(image, tiles)] * len(tiles)
