"""Finds a table's header by the names that its reader expects."""

import re
from collections.abc import Iterable, Sequence

SEARCHED_ROWS = 30


def squashed(name: object) -> str:
    """A column's name, whatever its case and spacing."""
    return re.sub(r"[\W_]", "", str(name)[:200].lower())


class Header:
    def __init__(self, names: Iterable[str] = ()) -> None:
        self._names = set(map(squashed, names)) - {""}

    def count(self, cells: Iterable[object]) -> int:
        """How many of the expected names are among them."""
        return len(self._names.intersection(map(squashed, cells)))

    def find(self, rows: Sequence[Sequence[str]]) -> int | None:
        """The place of the row with the most names, or else of the first that is not blank."""
        widths = [sum(bool(cell.strip()) for cell in row) for row in rows]

        def score(place: int) -> int:
            # A lone name may be a value by chance, unless what is above it looks like a title.
            is_under_title = widths[place] == 1 or max(widths[:place], default=0) < widths[place]
            count = self.count(rows[place])
            return count if count > 1 or is_under_title else 0

        return max((place for place, width in enumerate(widths) if width), key=score, default=None)
