"""Recognises a row's columns, and makes it a conversation, a text or tokens."""

from collections.abc import Iterable, Mapping
from itertools import chain, cycle
from typing import Any, NamedTuple

from outsize.errors import InputError
from outsize.text.image_parts import MessageImages
from outsize.text.messages import Turn, paragraphs
from outsize.training.data import row_images
from outsize.training.data.cells import column_key, structured
from outsize.training.data.messages import (
    as_messages,
    is_trained,
    read_tools,
    read_turns,
    turn,
    without_padding,
)
from outsize.training.data.row import Row
from outsize.training.data.token_rows import TokenRow, has_mask, read_tokens

# The columns that each shape needs. The first that a row has is taken.
SHAPES = {
    "messages": ("messages",),
    "ShareGPT": ("conversations",),
    "user and assistant": ("user", "assistant"),
    "Alpaca": ("instruction", "output"),
    "prompt and completion": ("prompt", "completion"),
    "text": ("text",),
    "tokens": ("input_ids",),
}
ROLES = (
    *(name for names in SHAPES.values() for name in names),
    *("input", "history", "system", "tools", "chat_template_kwargs", "kto_tag", "images"),
)
PREFERENCE_ROLES = ("chosen", "rejected", "label")
CHATS = ("messages", "conversations")
_PROMPTS = ("prompt", "user", *CHATS, "instruction")
_NESTED_LIST = ("[[", "[(", "[{", "[array(", "['{")  # How one begins, when it is written as text.


class ChatRow(NamedTuple):
    """A row that is a conversation, to be rendered by the chat template."""

    turns: list[Turn]
    trained: list[int]  # Places of assistant turns.
    tools: Any = None
    variables: Mapping[str, Any] = {}  # chat_template_kwargs.
    images: MessageImages | None = None  # The turns have their marks.

    @property
    def has_tools(self) -> bool:
        return bool(self.tools) or any("tool_calls" in turn for turn in self.turns)


class TextRow(NamedTuple):
    """A row of plain text, of which only the completion is trained."""

    prompt: str
    completion: str
    dropped: str = ""  # Why there is nothing to train, where the row's columns say so.


class PromptRow(NamedTuple):
    """A row of RL data: something to answer, and the columns that rewards read."""

    content: str | list[Turn]  # A text to continue, or turns to answer.
    tools: Any
    columns: dict[str, Any]  # The row's own, for rewards.
    variables: Mapping[str, Any] = {}
    dropped: str = ""


def parse_columns(columns: str | Mapping[str, str] | None) -> dict[str, str]:
    """Reads `user=question,assistant=answer`. A name with nothing after its `=` is ignored."""
    pairs: Any = columns or {}
    if isinstance(pairs, str):
        parts = (pair.partition("=") for pair in pairs.split(","))
        pairs = {role if equals else "": name for role, equals, name in parts}
    named = {column_key(role): column_key(name or "") for role, name in pairs.items()}
    roles = (*ROLES, *PREFERENCE_ROLES)
    if not all(role in roles if name else role for role, name in named.items()):
        raise InputError(
            "--columns must be like user=question,assistant=answer. The names on the left are: "
            f"{', '.join(roles)}."
        )
    return named


def header_names(columns: Mapping[str, str]) -> Iterable[str]:
    """The names by which a table's header can be told from a title."""
    return (*ROLES, *PREFERENCE_ROLES, "answer", *filter(None, columns.values()))


def parse_variables(given: object, name: str = "--chat-template-kwargs") -> dict[str, Any]:
    """The variables for a chat template, from an object or its JSON."""
    try:
        variables = structured(given, name)
    except InputError:
        variables = given
    if variables is not None and not isinstance(variables, Mapping):
        raise InputError(f'{name} must be a JSON object, like {{"enable_thinking": false}}.')
    return {str(key): value for key, value in (variables or {}).items() if value is not None}


def read_row(
    given: object,
    columns: Mapping[str, str],
    has_template: bool,
    images: MessageImages | None = None,
) -> tuple[str, ChatRow | TextRow | TokenRow]:
    """The name of a row's shape, and the row in that shape. `images` gets those of a chat."""
    row = Row(given, columns, ROLES, images if has_template else None)
    row.check_no_preference()
    shape = _shape(row)
    if shape != "text":
        row.check_no_media()
    if reason := row.reason_to_drop(shape != "text", shape == "prompt and completion"):
        return shape, TextRow("", "", reason)
    asking = [SHAPES[shape][0], *["input"] * (shape == "Alpaca")]
    if all(map(row.lacks, asking)):
        return shape, TextRow("", "", f"its {asking[0]} is missing")
    if row[reply := SHAPES[shape][-1]] is None:
        return shape, TextRow("", "", f"its {reply} is missing")
    if shape == "tokens":
        row.check_no_images("Give its messages in place of its tokens.")
        return shape, read_tokens(row)
    if shape == "text":
        return shape, TextRow("", row.text("text"))
    if shape == "prompt and completion":
        return shape, _completed(row)
    if reply in CHATS:
        return shape, conversation(row, [], read_turns(row[reply], reply, row.images))
    turns = asked(row, SHAPES[shape][0])
    if not has_template:
        return shape, TextRow(as_text(row, turns), row.text(reply))
    return shape, conversation(row, [], [*turns, turn("assistant", row.text(reply))])


def has_prompt(given: object, columns: Mapping[str, str]) -> bool:
    return bool(Row(given, columns, ROLES).filled(*_PROMPTS))


def read_prompt(given: object, columns: Mapping[str, str], has_template: bool) -> PromptRow:
    row = Row(given, columns, ROLES)
    present = [role for role in [r for r in _PROMPTS if r in row.named] or _PROMPTS if role in row]
    if not present:
        raise InputError(
            f"the row has {row.listed()}, but needs a prompt, as text or as messages. Name "
            "another column like --columns user=question."
        )
    row.check_no_media()
    others = {str(name).strip(): x for name, x in row.given.items() if column_key(name) != "prompt"}
    if not (role := next((role for role in present if not row.lacks(role)), None)):
        return PromptRow("", None, others, dropped=f"its {present[0]} is missing")
    if role in ("user", "instruction"):
        turns = asked(row, role)
        if not has_template:
            return PromptRow(as_text(row, turns), None, others)
    elif messages := row[role] if role in CHATS else as_messages(row[role]):
        turns = read_turns(messages, role)
        turns = turns[:-1] if turns[1:] and turns[-1]["role"] == "assistant" else turns
    else:
        return PromptRow(plain_prompt(row), None, others)
    chat = conversation(row, turns, [])
    return PromptRow(chat.turns, chat.tools, others, chat.variables)


def _shape(row: Row) -> str:
    """Shapes whose cells are filled come before those whose columns are merely there."""
    named = [shape for shape, names in SHAPES.items() if row.named.keys() & names]
    if has_mask(row) and not named:
        return "tokens"
    present = [shape for shape in named or SHAPES if all(name in row for name in SHAPES[shape])]
    if not present:
        raise InputError(
            f"the row has {row.listed()}, but needs one of: "
            f"{'; '.join(' and '.join(SHAPES[shape]) for shape in named or SHAPES)}. Name other "
            "columns like --columns user=question,assistant=answer."
        )

    def is_filled(role: str) -> bool:
        return not row.lacks(role) if role in CHATS else row[role] is not None

    return next((shape for shape in present if all(map(is_filled, SHAPES[shape]))), present[0])


def asked(row: Row, role: str) -> list[Turn]:
    """The history, and then the question."""
    parts = row.text(role), row.text("input") if role == "instruction" else ""
    return [*_history(row), turn("user", paragraphs(*parts))]


def _history(row: Row) -> list[Turn]:
    """Alpaca's pairs of a question and its reply, or messages. Mere text is something else."""
    history = row["history"]
    if isinstance(history, str) and history.lstrip().startswith(_NESTED_LIST):
        history = structured(history, "history")
    if not isinstance(history, list) or not history:
        return []
    if all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        history = list(map(turn, cycle(("user", "assistant")), chain(*history)))
    try:
        return read_turns(history, "history", row.images)
    except InputError as error:
        cause = f"history must be [question, reply] pairs, or {error}"
        raise row.refusal("history", cause) from None


def as_text(row: Row, turns: list[Turn]) -> str:
    """A prompt for a model with no chat template."""
    parts = [row.text("system"), *(str(each.get("content", "")) for each in turns)]
    return paragraphs(*parts) + "\n\n"


def plain_prompt(row: Row, as_chat: str = "user=prompt,assistant=completion") -> str:
    """`as_chat` is the `--columns` that would make a chat of the row."""
    prompt = row.text("prompt")
    row.check_no_images(f"To make one, give --columns {as_chat}.")
    lost = "system" if row.text("system").strip() not in prompt else None
    if lost := lost or ("history" if _history(row) else None):
        raise row.refusal(
            lost,
            f"the row has {lost}, but a prompt of plain text is taken as it is. To make a chat, "
            f"name it like --columns {as_chat}.",
        )
    return prompt


def _completed(row: Row) -> ChatRow | TextRow:
    """Outside a table, text is taken for messages only if both cells hold them."""
    cells = row["prompt"], row["completion"]
    prompt, completion = map(as_messages, cells)
    if not row.is_table and not (prompt and completion):
        prompt, completion = (None if isinstance(x, str) else as_messages(x) for x in cells)
    if prompt is None and completion is None:
        return TextRow(plain_prompt(row), row.text("completion"))
    if completion is None:
        completion = [turn("assistant", row.text("completion"))]
    turns = read_turns(completion, "completion", row.images)
    if prompt is not None:
        context = read_turns(prompt, "prompt", row.images)
    elif turns[0]["role"] == "assistant":
        context = asked(row, "prompt")
    else:
        context = []
    return conversation(row, context, turns)


def conversation(row: Row, context: list[Turn], turns: list[Turn]) -> ChatRow:
    """Only `turns` may be trained. Preference data often repeats the `context` at their start."""
    if turns[: len(context)] == context and len(turns) > len(context):
        turns = turns[len(context) :]
    if row.text("system") and (context or turns)[0]["role"] != "system":
        context = [turn("system", row.text("system")), *context]
    trained = [place for place, each in enumerate(turns, len(context)) if is_trained(each)]
    tools = read_tools(row[row.filled("tools", "functions") or "tools"])
    turns = context + turns
    if row.images is not None:
        turns = row_images.with_column(turns, row.listed_images(), row.images)
    chat = ChatRow(turns, trained, tools, images=row.images)
    if chat.has_tools:
        written = as_messages(row[row.filled(*CHATS, "prompt") or "prompt"]) or []
        tools = without_padding(chat.turns, tools, written)
    variables = parse_variables(row["chat_template_kwargs"], "chat_template_kwargs")
    return chat._replace(tools=tools, variables=variables)
