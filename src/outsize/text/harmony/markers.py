"""The tokens that frame a message: START, role, CHANNEL, channel, MESSAGE, text, END."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from outsize.text.calls.form import CallFormat
from outsize.text.grammar import Thinking
from outsize.text.patterns import NAME

if TYPE_CHECKING:  # It is slow to import, and `--help` imports this.
    from outsize.text.tokenizer import Tokenizer

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, RETURN, CALL = "<|end|>", "<|return|>", "<|call|>"
WITHIN_REPLY = (START, CHANNEL, CONSTRAIN, MESSAGE, END)
ALL = (*WITHIN_REPLY, RETURN, CALL)

ASSISTANT = f"{START}assistant"
ANALYSIS, FINAL = f"{CHANNEL}analysis{MESSAGE}", f"{CHANNEL}final{MESSAGE}"
FUNCTIONS = "functions."
CALL_FORMAT = CallFormat(
    (f" to={FUNCTIONS}",),
    f"{NAME}{CHANNEL}commentary json{MESSAGE}",
    f"{CALL}{ASSISTANT} to={FUNCTIONS}",
    CALL,
)


def is_harmony(template: str) -> bool:
    return CHANNEL in template and MESSAGE in template


def reply_start(prompt: str) -> Thinking:
    if prompt.endswith(ASSISTANT):
        return Thinking.IN_HEADER
    return Thinking.BEFORE_HEADER if prompt.endswith((END, RETURN, CALL)) else Thinking.IN_FINAL


def end_tokens(tokenizer: "Tokenizer", named: Collection[int]) -> frozenset[int]:
    """What ends a reply. Checkpoints do not all name CALL, and END only ends a message."""
    if not is_harmony(str(tokenizer.backend.chat_template)):
        return frozenset(named)
    return tokenizer.ids_of([RETURN, CALL]).union(named) - tokenizer.ids_of([END])
