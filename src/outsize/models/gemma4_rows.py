"""What passes between Gemma 4's blocks: the residual stream, then each layer's own embedding, and
then any keys and values that layers share."""

import math
from dataclasses import replace

import numpy as np
from torch import Tensor

from outsize.models.config import invalid
from outsize.models.model import Weights
from outsize.models.variant import Dimensions, Residual
from outsize.ops.batch import Batch
from outsize.ops.interface import Ops
from outsize.ops.lookup import token_rows


class LayerEmbeddings:
    """Each layer's is a row of a table, plus a projection of the token's first embedding."""

    def __init__(self, weights: Weights, size: Dimensions, layers: int) -> None:
        config, self.extra = size.config, size.config.count("hidden_size_per_layer_input")
        self.width, rows = layers * self.extra, config.count("vocab_size_per_layer_input")
        self.padding, name = config.get("pad_token_id", 0), "model.per_layer"
        if rows < config.count("vocab_size") or self.padding not in range(rows):
            raise invalid("vocab_size_per_layer_input must cover every token, and pad_token_id")
        table = weights.table("model.embed_tokens_per_layer", rows, self.width, self._rows)
        self.table = replace(table, padding=self.padding)
        self.projection = weights.linear(f"{name}_model_projection", self.width, size.hidden)
        self.norm = size.norm(weights, f"{name}_projection_norm", self.extra)

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        projected = ops.scale(ops.linear(x, self.projection)[0], 1 / math.sqrt(x.shape[1]))
        normed, looked_up = ops.rms_norm(projected, self.norm), ops.look_up(self.table, batch)
        return ops.scale(ops.add(normed, looked_up, math.sqrt(self.extra)), math.sqrt(0.5))

    def _rows(self, batch: Batch) -> np.ndarray:
        """An image's tokens count as padding."""
        rows = token_rows(batch)
        for first, given, _ in batch.embeddings:
            rows[first : first + len(given)] = self.padding
        return rows


class Gemma4Rows(Residual):
    """Rows of `width` columns, of which those for keys and values begin as zeros."""

    def __init__(
        self, weights: Weights, size: Dimensions, own: LayerEmbeddings | None, width: int
    ) -> None:
        super().__init__(weights, size)
        self.embeddings, self.hidden, self.width = own, size.hidden, width

    def expand(self, ops: Ops, embedded: Tensor, batch: Batch) -> Tensor:
        if self.embeddings:
            embedded = ops.join(embedded, self.embeddings(ops, embedded, batch), 1)
        return ops.pad_columns(embedded, self.width)

    def collapse(self, ops: Ops, hidden: Tensor) -> Tensor:
        return super().collapse(ops, ops.columns(hidden, 0, self.hidden))
