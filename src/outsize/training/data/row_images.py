"""A row's images, and their places in its messages, as TRL and LLaMA-Factory write them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from outsize.errors import InputError
from outsize.text.image_parts import MessageImages, payload
from outsize.text.messages import Turn
from outsize.training.data.cells import is_blank, structured

COLUMNS = "images", "image"
TAG = "<image>"
# For a part that stands for one of the column's images, perhaps with its index.
_SLOT = re.compile("\ufdd2([0-9]*)\ufdd2")


def _slot(index: int | str) -> str:
    return f"\ufdd2{index}\ufdd2"


def as_list(cell: Any) -> list[Any]:
    """The images in a cell, which a table holds as text."""
    if isinstance(cell, str):
        cell = structured(cell, "images") if cell.lstrip().startswith("[") else cell.strip()
    return [each for each in (cell if isinstance(cell, list) else [cell]) if not is_blank(each)]


def stand_in(part: Mapping[str, Any], images: MessageImages) -> str:
    """The text for an image's part. LLaMA-Factory keys its content `value`."""
    part = {"image": part.get("value"), **part}
    if payload(part) is not None:
        return images.mark(part)
    index = part.get("index")
    return _slot(index if type(index) is int and index >= 0 else "")


def with_column(turns: Sequence[Turn], listed: Sequence[Any], images: MessageImages) -> list[Turn]:
    """The turns with marks for the column's images: in place of the parts that have no content,
    or else of the tags in their text, or else at the start of the user's first turn."""
    texts = [text if isinstance(text := each.get("content"), str) else "" for each in turns]
    if listed and not any(map(_SLOT.search, texts)):
        if not any(TAG in text for text in texts):
            first = next((n for n, each in enumerate(turns) if each["role"] == "user"), 0)
            texts[first] = TAG * len(listed) + texts[first]
        texts = [text.replace(TAG, _slot("")) for text in texts]
    indices = (index for text in texts for index in _SLOT.findall(text))
    slots = [int(index or place) for place, index in enumerate(indices)]
    if set(slots) != set(range(len(listed))):
        raise InputError(
            f"the row has {len(listed)} images, but its messages have places for {len(slots)}. "
            f'Each needs one {TAG}, or one part like {{"type": "image"}}.'
        )
    marks = list(map(images.add, listed))
    filled = (marks[slot] for slot in slots)
    return [
        each | {"content": _SLOT.sub(lambda _: next(filled), text)} if text else each
        for each, text in zip(turns, texts, strict=True)
    ]
