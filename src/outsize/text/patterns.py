"""Regular expressions for text that a template writes. Python and `llguidance` both read them."""

import os
import re
from collections.abc import Sequence
from typing import Any, cast

# Slots in such text, for what differs from call to call.
NAME, ID, INDEX = "\ue000", "\ue001", "\ue002"
GAP = r"[ \t\r\n]{0,16}"  # Bounded, or a model could write white space for ever.
NOTHING = "(?!)"

_LONGEST_TAG = 62
_TAG = re.compile(rf"<[^<>\n{NAME}{ID}{INDEX}]{{1,{_LONGEST_TAG - 2}}}>|\[/?[A-Z_]{{2,30}}\]")
_ATOM = re.compile(rf"{_TAG.pattern}|```\w*|<[\w/|\uff5c:▁]*|\w+|\s+|.")
_SLOTS = {ID: r"[A-Za-z0-9_.:\-]{1,40}", INDEX: "[0-9]{1,4}"}
_PUNCTUATION = ("[", "]", "{", "}", ",", ";")


def atoms(text: str) -> list[str]:
    """The text as tags, words, runs of white space and other single characters."""
    return _ATOM.findall(text)


def is_tag(text: str) -> bool:
    return bool(_TAG.fullmatch(text))


def escape(text: str) -> str:
    plain = re.sub(r"[\\.+*?()|\[\]{}^$#&~-]", r"\\\g<0>", text)
    return plain.replace("\n", r"\n").replace("\r", r"\r").replace("\t", r"\t")


def one_of(patterns: list[str]) -> str:
    """The pattern for any of these. With none, it matches nothing."""
    return f"(?:{'|'.join(patterns or [NOTHING])})"


def exactly(text: str, name: str = "") -> str:
    """The pattern for just this text. `name` is the pattern of a tool's name."""
    slots = _SLOTS | {NAME: name}
    # A template that joins its arguments by lines leaves a blank one where there are none.
    return "".join(slots.get(a) or (r"\n\n?" if a == "\n" else escape(a)) for a in atoms(text))


def loosely(text: str, name: str = "", optional: tuple[str, ...] = ()) -> list[str]:
    """A pattern for each atom, which lets a model stray in its spacing, and leave out an id, a
    code fence or an `optional` atom. None ends in white space, which a lexer cannot give back."""
    slots, pieces, before = _SLOTS | {NAME: name}, list[str](), " "
    for atom in atoms(text):
        if not atom.isspace():
            apart = any(a.isspace() or is_tag(a) or a in _PUNCTUATION for a in (before, atom))
            piece = GAP * apart + (slots.get(atom) or escape(atom))
            if atom.startswith("```"):
                piece = f"(?:{GAP}```(?:json)?)?"
            elif atom == ID and is_tag(before) and len(pieces) > 1:
                piece = f"(?:{pieces.pop()}{piece})?"
            pieces.append(f"(?:{piece})?" if atom in optional else piece)
        before = atom
    return pieces


def common_start(*texts: str) -> str:
    """The start that all the texts share, in whole atoms."""
    shared = len(_shared(texts))
    start = texts[0].rfind("\n", 0, shared) + 1  # No tag holds a line break.
    rows = [atoms(text[start : shared + _LONGEST_TAG]) for text in texts]
    return texts[0][:start] + "".join(_shared(rows))


def common_end(*texts: str) -> str:
    return "".join(_shared([atoms(text)[::-1] for text in texts])[::-1])


def _shared(rows: Sequence[Any]) -> Sequence[str]:
    return cast(Sequence[str], os.path.commonprefix(rows))  # noqa: RUF071 - of any sequences


def first_marker(text: str, markers: Sequence[str]) -> tuple[int, bool]:
    """Where the first marker starts, or else where one may be starting."""
    if starts := [at for marker in markers if (at := text.find(marker)) >= 0]:
        return min(starts), True
    return min(possible_start(text, marker) for marker in markers), False


def possible_start(text: str, marker: str) -> int:
    """Where the longest end of `text` that `marker` begins with starts."""
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return len(text) if start < 0 else start
