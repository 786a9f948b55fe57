"""A model's vision tower as it is stored, and the memory that an image asks of it."""

import hashlib
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Self

from outsize.checkpoint.source import Source
from outsize.checkpoint.vision import find_tower
from outsize.errors import InputError, ModelError
from outsize.memory.arena import footprint
from outsize.memory.ring import ring_bytes
from outsize.memory.workspace import allocation_bytes
from outsize.models.vision.families import build_processor
from outsize.models.vision.tower import Tile, Tower
from outsize.options.loading import IMAGE_TOKENS
from outsize.reporting.progress import log
from outsize.runtime.options import Options
from outsize.runtime.packed_model import PackedModel

RING_SLOTS = 2  # A slab is multiplied by a whole tile, which hides the reading of the next.


class Vision:
    """A tower and its image processor. No weight is looked at until `prepare`.

    The tower is never rounded: it is small beside its model, and a pass is bound by arithmetic.
    """

    def __init__(self, source: Source, options: Options) -> None:
        self.files = PackedModel(source, replace(options, weights="original", max_model_len=None))
        self.processor = build_processor(
            self.files.config, options.max_image_tokens or IMAGE_TOKENS
        )
        if self.processor.max_tokens > (options.max_image_tokens or self.processor.max_tokens):
            raise InputError(
                f"This model cannot scale an image to under {self.processor.max_tokens:,} tokens. "
                "Leave out --max-image-tokens."
            )
        self.activation_bytes = lru_cache(64)(self._activation_bytes)
        self._identity, self._preparing = b"", threading.Lock()

    @classmethod
    def find(cls, model: PackedModel) -> Self | None:
        """A tower that cannot run does not keep its model from reading text."""
        options = model.options
        try:
            source = find_tower(model.source, model.cache.root, options.mmproj)
            found = cls(source, options) if source else None
        except ModelError as error:
            if options.image_flags:
                raise
            log.warning("This model will take no images. %s", error)
            return None
        if not found and options.image_flags:
            raise InputError(
                f"{model.source.name} takes no images. Leave out {options.image_flags[0]}."
            )
        return found

    @property
    def tower(self) -> Tower:
        assert isinstance(self.files.model, Tower)
        return self.files.model

    def prepare(self) -> bytes:
        """Finds its weights, in any thread. Gives what stands for all that an image's rows depend
        on, besides that image and the device."""
        with self._preparing:
            if not self._identity:
                self.files.prepare()
                self.activation_bytes.cache_clear()  # The formats were only a forecast.
                limit = self.processor.max_tokens.to_bytes(8)
                self._identity = hashlib.sha256(self.files.identity() + limit).digest()
        return self._identity

    @property
    def least_weight_bytes(self) -> int:
        """If as much as possible streams."""
        pins = self.tower.pins
        return min(pins.total_bytes, pins.required_bytes + ring_bytes(RING_SLOTS, pins.slot_bytes))

    def pass_bytes(self, tiles: Sequence[Tile]) -> int:
        """The least that the tower needs for them, in the memory that it computes in."""
        return self.least_weight_bytes + max(map(self.activation_bytes, set(tiles)))

    def row_bytes(self, tiles: Sequence[Tile]) -> int:
        return 4 * self.tower.vocab_size * sum(tile.tokens for tile in tiles)

    def pixel_bytes(self, tiles: Sequence[Tile]) -> int:
        """Beside the decoded image: two scaled copies of it, and one tile's patches."""
        patches = [tile.patches for tile in tiles]
        scaled = 2 * 4 * sum(patches) * self.processor.patch_size**2
        return scaled + 2 * 4 * max(patches) * self.tower.hidden_size

    def _activation_bytes(self, tile: Tile) -> int:
        tower = self.tower
        embedding, blocks, head = tower.trace(tile)
        patches = allocation_bytes(4 * tile.patches * tower.hidden_size)
        peak = max(patches + embedding.peak, head.peak, *(each.peak for each in blocks))
        return footprint(allocation_bytes(4 * tile.patches * tower.residual_size) + peak)
