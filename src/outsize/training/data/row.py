"""A row's cells by their roles, and the columns beside its text that change what it means."""

from collections.abc import Mapping
from typing import Any

from outsize.errors import InputError
from outsize.text.image_parts import MessageImages
from outsize.training.data import row_images
from outsize.training.data.cells import (
    NOT_A_VALUE,
    TableRow,
    as_number,
    column_key,
    is_blank,
    plain,
)
from outsize.training.data.messages import MEDIA, trainable

WEIGHTS = ("weight", "sample_weight", "loss_weight")
REJECTED = ("rejected", "rejected_response", "rejected_messages", "non_preferred_output")
CHOSEN = ("chosen", "chosen_response", "chosen_messages", "preferred_output")
FALSE_TAG, FALSE_LABEL = "its kto_tag is false", "its label is false"
_REPLIES = ("messages", "conversations", "assistant", "output", "completion", "text")


class Row:
    """A row's cells, by the role that each plays.

    `columns` maps a role to the column that plays it, or a column to "" to ignore it. `images`
    gets those of the row, if they can be trained on.
    """

    def __init__(
        self,
        row: object,
        columns: Mapping[str, str],
        roles: tuple[str, ...],
        images: MessageImages | None = None,
    ) -> None:
        self.images = images
        if not isinstance(row, Mapping):
            raise InputError('each row must be an object, like {"text": "Hello"}.')
        self.given, self.is_table = row, isinstance(row, TableRow)
        self.named = {role: name for role, name in columns.items() if name}
        cells: dict[str, Any] = {}
        for name, value in row.items():
            key = column_key(name)
            if cells.setdefault(key, value) is not value and key in (*roles, *self.named.values()):
                raise InputError(f"two columns are named {key}. Rename one.")
        if missing := [name for name in self.named.values() if name not in cells]:
            raise InputError(f"there is no column {missing[0]}, only {_listed(row)}.")
        # A column that is given another role does not keep its own.
        others = {*columns, *(set(self.named.values()) - set(roles))}
        self._cells = {name: value for name, value in cells.items() if name not in others}
        self._cells |= {role: cells[name] for role, name in self.named.items()}

    def __contains__(self, role: str) -> bool:
        return role in self._cells

    def __getitem__(self, role: str) -> Any:
        """A role's value, or None if it is missing."""
        value = plain(self._cells.get(role))
        return None if self.is_table and value in NOT_A_VALUE else value

    def filled(self, *roles: str) -> str | None:
        """The first of them that has a value."""
        return next((role for role in roles if not is_blank(self[role])), None)

    def lacks(self, role: str) -> bool:
        """Whether a value is missing. Only a table cannot tell that from an empty text."""
        return is_blank(self[role]) if self.is_table else self[role] is None

    def text(self, role: str) -> str:
        value = self[role]
        if value is not None and type(value) not in (str, int, float):
            raise InputError(f"{role} must be text, not {type(value).__name__}.")
        return "" if value is None else str(value)

    def listed(self) -> str:
        return _listed({name: value for name, value in self.given.items() if value is not None})

    def refusal(self, role: str, cause: str) -> InputError:
        return InputError(f"{cause} To train as if it had no {role}, give --columns {role}=")

    def check_no_media(self) -> None:
        for role in MEDIA:
            if self.images is not None and role in row_images.COLUMNS:
                continue
            if self.filled(role) and self[role] != "[]":
                raise self.refusal(role, f"the row has {role}, but {trainable(self.images)}.")

    def listed_images(self) -> list[Any]:
        return row_images.as_list(self[self.filled(*row_images.COLUMNS) or "images"])

    def check_no_images(self, mend: str) -> None:
        """For the shapes that are not chats."""
        if (role := self.filled(*row_images.COLUMNS)) and self.listed_images():
            raise self.refusal(role, f"the row has {role}, which only a chat can show. {mend}")

    def check_no_preference(self) -> None:
        """Refuses preference data, unless `--columns` names the replies that are meant."""
        rejected = self.filled(*REJECTED)
        if not rejected or self.named.keys() & _REPLIES:
            return
        chosen = next((name for name in CHOSEN if name in self), None)
        if not chosen and as_number(self[rejected]) == 0:  # A flag.
            return
        prompt = self.filled("prompt", "conversations", "instruction", "question")
        mend = f"prompt={prompt},completion={chosen}" if prompt else f"messages={chosen}"
        if prompt == "instruction":
            mend = f"output={chosen}"
        raise self.refusal(
            rejected,
            f"the row has {rejected}, so it is preference data. To learn from that, give "
            "--method dpo, orpo or kto."
            + f" To train on the chosen replies, give --columns {mend}."
            * bool(chosen),
        )

    def weight_reason(self) -> str | None:
        """Why the row is not trained, if its weight says so."""
        for role in WEIGHTS:
            if (weight := as_number(self[role])) == 0:
                return f"its {role} is 0"
            if weight not in (None, 1):
                raise self.refusal(role, f"the row's {role} is {weight:g}, but can only be 0 or 1.")
        return None

    def reason_to_drop(self, has_reply: bool, is_kto_shape: bool) -> str | None:
        """Why the row is not trained. A `label` beside text, or a number there, is a class."""
        if reason := self.weight_reason():
            return reason
        if self.filled("kto_tag") and (tag := as_number(self["kto_tag"])) != 1:
            if tag == 0:
                return FALSE_TAG
            raise self.refusal("kto_tag", "the row's kto_tag must be true or false.")
        if has_reply and str(self["label"]).strip().lower() == "false":
            return FALSE_LABEL
        if is_kto_shape and str(self["label"]).strip() in ("0", "0.0"):
            raise self.refusal(
                "label",
                "the row's label is 0, which may be a class or mark a bad reply. To learn from bad "
                "replies, give --method kto. To leave them out, give --columns kto_tag=label.",
            )
        return None


def _listed(row: Mapping[Any, Any]) -> str:
    return ", ".join(repr(str(name)[:40]) for name in list(row)[:12]) or "no values"
