"""Finds a table's header by the names that its reader expects."""

import re
from collections.abc import Iterable, Sequence

SEARCHED_ROWS = 30


def squashed(name: object) -> str:
    """A column's name, whatever its case and spacing."""
    return re.sub(r"[\W_]", "", str(name)[:200].lower())


class Header:
    """The names of the columns that a reader expects, by which a table's header is found."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self._names = set(map(squashed, names)) - {""}

    def count(self, cells: Iterable[object]) -> int:
        """How many of the expected names are among them."""
        return len(self._names.intersection(map(squashed, cells)))

    def find(self, rows: Sequence[Sequence[str]]) -> int | None:
        """The place of the row with the most names, or else of the first that is not blank."""
        widths = [sum(bool(cell.strip()) for cell in row) for row in rows]
        counts = list(map(self.count, rows))

        def score(place: int) -> int:
            """Values may spell names by chance. So a row as wide, above, is a title only if it has
            no name, and this row has several or nothing else."""
            wide = [counts[above] for above in range(place) if widths[above] >= widths[place]]
            is_plain = counts[place] > 1 or widths[place] == 1
            return counts[place] * (not wide or (is_plain and not any(wide)))

        return max((place for place, width in enumerate(widths) if width), key=score, default=None)
