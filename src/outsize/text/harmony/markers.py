"""The tokens that frame a message: START, role, CHANNEL, channel, MESSAGE, text, END."""

from collections.abc import Collection
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # It is slow to import, and `--help` imports this.
    from outsize.text.tokenizer import Tokenizer

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, RETURN, CALL = "<|end|>", "<|return|>", "<|call|>"
WITHIN_REPLY = (START, CHANNEL, CONSTRAIN, MESSAGE, END)
ALL = (*WITHIN_REPLY, RETURN, CALL)

ASSISTANT = f"{START}assistant"
ANALYSIS, FINAL = f"{CHANNEL}analysis{MESSAGE}", f"{CHANNEL}final{MESSAGE}"
FUNCTIONS = "functions."


def is_harmony(template: str) -> bool:
    return CHANNEL in template and MESSAGE in template


def end_tokens(tokenizer: "Tokenizer", named: Collection[int]) -> frozenset[int]:
    """What ends a reply. Checkpoints do not all name CALL, and END only ends a message."""
    if not is_harmony(str(tokenizer.backend.chat_template)):
        return frozenset(named)
    return tokenizer.ids_of([RETURN, CALL]).union(named) - tokenizer.ids_of([END])
