"""Recognises a row of preferences: a prompt with a pair of replies, or with one and its label."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from outsize.errors import InputError
from outsize.text.image_parts import MessageImages
from outsize.text.messages import Turn
from outsize.training.data.cells import as_number
from outsize.training.data.messages import as_messages, read_turns, turn
from outsize.training.data.row import CHOSEN, REJECTED, Row
from outsize.training.data.shapes import (
    CHATS,
    PREFERENCE_ROLES,
    ROLES,
    ChatRow,
    TextRow,
    as_text,
    asked,
    conversation,
    plain_prompt,
)

# The first of each that a row has is taken.
_PROMPTS = ("prompt", "user", *CHATS, "instruction", "question", "query", "input")
_REPLIES = ("completion", "assistant", "output", "response")
_LABELS = ("kto_tag", "label")
_AS_CHAT = "user=prompt"

_Content = str | list[Turn]


class PreferenceRow(NamedTuple):
    """A row's replies, each after its prompt. A row with a label has only one of the two."""

    shape: str
    chosen: ChatRow | TextRow | None = None
    rejected: ChatRow | TextRow | None = None
    dropped: str = ""  # Why there is nothing to train.


class _MissingError(Exception):
    """Names the role of a cell that is empty."""


def read_preferences(
    given: object,
    columns: Mapping[str, str],
    has_template: bool,
    takes_labels: bool,
    images: MessageImages | None = None,
) -> PreferenceRow:
    """Without `takes_labels`, only pairs are accepted. `images` gets those of a chat."""
    roles = (*ROLES, *PREFERENCE_ROLES)
    row = Row(_unnested(given), columns, roles, images if has_template else None)
    rejected, label = _first(row, REJECTED), _first(row, _LABELS)
    if rejected and label and takes_labels and (label in row.named or not row.filled(*REJECTED)):
        rejected = None
    if not (rejected or (label and takes_labels)):
        raise _unrecognised(row, takes_labels)
    shape = "pairs" if rejected else "labelled replies"
    row.check_no_media()
    if reason := row.weight_reason():
        return PreferenceRow(shape, dropped=reason)
    reply = (_first(row, CHOSEN) if rejected else None) or _first(row, _REPLIES)
    try:
        if label and not rejected:
            is_good = _is_good(row, label)
            (only,) = _sides(row, [reply], has_template)
            return (
                PreferenceRow(shape, chosen=only) if is_good else PreferenceRow(shape, None, only)
            )
        good, bad = _sides(row, [reply, rejected], has_template)
    except _MissingError as role:
        return PreferenceRow(shape, dropped=f"its {role} is missing")
    return PreferenceRow(shape, good, bad)


def _unnested(given: object) -> object:
    """OpenAI's rows have their messages and tools within `input`."""
    if isinstance(given, Mapping) and isinstance(inner := given.get("input"), Mapping):
        return {name: value for name, value in given.items() if name != "input"} | dict(inner)
    return given


def _first(row: Row, roles: Sequence[str]) -> str | None:
    """One that `--columns` names, or else one that is filled, or else one that is there."""
    present = [role for role in roles if role in row.named] or [x for x in roles if x in row]
    return row.filled(*present) or next(iter(present), None)


def _unrecognised(row: Row, takes_labels: bool) -> InputError:
    needed = "chosen and rejected" + ", or a reply with a label" * takes_labels
    mend = "Name other columns like --columns user=question,chosen=good,rejected=bad."
    if not takes_labels and row.filled(*_LABELS):
        mend = "For replies that are labelled good or bad, give --method kto."
    return InputError(f"the row has {row.listed()}, but needs {needed}. {mend}")


def _is_good(row: Row, label: str) -> bool:
    if row.lacks(label):
        raise _MissingError(label)
    if (value := as_number(row[label])) not in (0, 1):
        raise InputError(f"{label} must be true, false, 1 or 0, not {str(row[label])[:40]!r}.")
    return value == 1


def _sides(row: Row, roles: Sequence[str | None], has_template: bool) -> list[ChatRow | TextRow]:
    """For the reply in each of those columns. None stands for the last turn of the row's chat."""
    if missing := [role for role in roles if role and row.lacks(role)]:
        raise _MissingError(missing[0])
    replies = _replies(row, [role for role in roles if role])
    if roles[0] is None:
        prompt, last = _split_chat(row, len(roles) > 1)
        return _chats(row, prompt, [last, *replies])

    role = _first(row, _PROMPTS)
    has_turns = any(isinstance(reply, list) for reply in replies)
    turns = _prompt_turns(row, role, has_turns) if role and not row.lacks(role) else None
    are_whole = all(map(_has_own_prompt, replies))
    if turns and (role == "prompt" or not are_whole):
        return _chats(row, turns, replies)
    if are_whole:  # As in UltraFeedback, whatever is beside them.
        return _chats(row, *_shared_turns([_as_turns(reply) for reply in replies]))
    if role is None:
        return _shared_text(row, [reply for reply in replies if isinstance(reply, str)])
    if row.lacks(role):
        raise _MissingError(role)
    if has_turns or (has_template and role != "prompt"):
        return _chats(row, asked(row, role), replies)
    text = plain_prompt(row, _AS_CHAT) if role == "prompt" else as_text(row, asked(row, role))
    return [TextRow(text, str(reply)) for reply in replies]


def _replies(row: Row, roles: Sequence[str]) -> list[_Content]:
    """Outside a table, text is taken for messages only if every reply holds them."""
    listed = [_listed(row, role) for role in roles]
    replies: list[_Content] = []
    for role, messages in zip(roles, listed, strict=True):
        is_text = isinstance(row[role], str) and not (row.is_table or all(listed))
        if messages is None or is_text:
            replies.append(row.text(role))
        else:
            replies.append(read_turns(messages, role, row.images))
    return replies


def _listed(row: Row, role: str) -> list[Any] | None:
    """ShareGPT's reply is one message, which a table holds as text."""
    cell = row[role]
    is_one = row.is_table and isinstance(cell, str) and cell.lstrip().startswith("{")
    return as_messages(f"[{cell}]" if is_one else cell)


def _split_chat(row: Row, is_pair: bool) -> tuple[list[Turn], list[Turn]]:
    """The turns before the last, and the last."""
    if not (role := _first(row, CHATS)):
        name = "chosen" if is_pair else "completion"
        raise InputError(
            f"the row has {row.listed()}, but no {name}. Name its column like "
            f"--columns {name}=answer."
        )
    if row.lacks(role):
        raise _MissingError(role)
    turns = read_turns(row[role], role, row.images)
    return turns[:-1], turns[-1:]


def _prompt_turns(row: Row, role: str, has_turns: bool) -> list[Turn] | None:
    """If the prompt is messages. A whole chat's last reply gives way to the row's own."""
    if role in CHATS:
        turns = read_turns(row[role], role, row.images)
        return turns[:-1] if turns[1:] and turns[-1]["role"] == "assistant" else turns
    is_text = isinstance(row[role], str) and not (row.is_table or has_turns)
    messages = None if is_text else as_messages(row[role])
    return None if messages is None else read_turns(messages, role, row.images)


def _has_own_prompt(reply: _Content) -> bool:
    return isinstance(reply, list) and reply[0]["role"] != "assistant"


def _as_turns(reply: _Content) -> list[Turn]:
    return reply if isinstance(reply, list) else [turn("assistant", reply)]


def _shared_turns(chats: Sequence[list[Turn]]) -> tuple[list[Turn], list[list[Turn]]]:
    """The turns that the chats begin with, and the rest of each, which has its last at least."""
    count, most = 0, min(map(len, chats)) - 1
    while count < most and all(chat[count] == chats[0][count] for chat in chats):
        count += 1
    return chats[0][:count], [chat[count:] for chat in chats]


def _shared_text(row: Row, texts: Sequence[str]) -> list[ChatRow | TextRow]:
    """The prompt is what the texts begin with. A space at its end belongs to the next word."""
    starts = [text.rstrip()[:-1] for text in texts]  # Each reply keeps a character at least.
    prompt = os.path.commonprefix(starts).removesuffix(" ")  # noqa: RUF071 - they are no paths
    if len(texts) < 2 or not prompt.strip() or row.filled("system"):
        raise InputError(
            f"the row has {row.listed()}, but needs a prompt. Name its column like "
            "--columns user=question."
        )
    row.check_no_images("Give its replies as messages.")
    return [TextRow(prompt, text[len(prompt) :]) for text in texts]


def _chats(row: Row, prompt: list[Turn], replies: Sequence[_Content]) -> list[ChatRow | TextRow]:
    return [conversation(row, prompt, _as_turns(reply)) for reply in replies]
