"""Rows that are tokenized already, as TRL and LLaMA-Factory save them."""

from typing import NamedTuple

import numpy as np

from outsize.errors import InputError
from outsize.training.data.cells import structured
from outsize.training.data.row import Row

MASKS = ("completion_mask", "assistant_masks", "loss_mask")
IGNORED = -100  # The label of a token that is not trained.


class TokenRow(NamedTuple):
    """A row of token ids, which may pack several sequences."""

    ids: np.ndarray
    trained: np.ndarray
    starts: np.ndarray  # Of each sequence after the first.


def has_mask(row: Row) -> bool:
    """Whether the row says which of its tokens are trained, so that its text is not enough."""
    if not row.filled("input_ids"):
        if mask := row.filled(*MASKS):
            raise row.refusal(mask, f"the row has {mask}, but no input_ids for it to mask.")
        return False
    is_masked = bool(row.filled(*MASKS)) or str(IGNORED) in str(row["labels"])
    return is_masked and not read_tokens(row).trained[1:].all()


def read_tokens(row: Row) -> TokenRow:
    ids = _numbers(row, "input_ids")
    trained, sequences = np.ones(len(ids), bool), np.ones(len(ids), np.int64)
    if row.filled("attention_mask"):  # LLaMA-Factory numbers a packed row's sequences here.
        sequences = _numbers(row, "attention_mask", len(ids))
    kept = sequences != 0
    if row.filled("seq_lengths"):
        lengths = _numbers(row, "seq_lengths")
        if lengths.min() < 0 or lengths.sum() != len(ids):
            raise InputError("seq_lengths must add up to the length of input_ids.")
        sequences = np.repeat(np.arange(len(lengths)), lengths)
    if row.filled("labels"):
        labels = _numbers(row, "labels", len(ids))
        trained = labels != IGNORED
        if (labels != ids)[trained & kept].any():
            raise row.refusal("labels", f"each of labels must be its own token, or {IGNORED}.")
    for mask in filter(row.filled, MASKS):
        trained &= _numbers(row, mask, len(ids)) != 0
    if (ids[kept] < 0).any():
        raise InputError("input_ids cannot be negative.")
    return TokenRow(ids[kept], trained[kept], np.flatnonzero(np.diff(sequences[kept])) + 1)


def _numbers(row: Row, role: str, count: int | None = None) -> np.ndarray:
    values = structured(row[role], role)
    is_whole = isinstance(values, list) and all(
        isinstance(value, int) and abs(value) < 1 << 31 for value in values
    )
    if not is_whole or not values or len(values) != (count or len(values)):
        each = ", one for each of input_ids" * bool(count)
        raise row.refusal(role, f"{role} must be a list of whole numbers{each}.")
    return np.array(values, np.int64)
