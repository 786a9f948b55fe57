"""What coding agents ask for, in any protocol, put in terms that an open text model can follow."""

import functools
import json
from collections.abc import Iterable, Mapping
from typing import Literal

from outsize.reporting.progress import log
from outsize.text.chat import text_of
from outsize.text.tools import Tool

Verbosity = Literal["low", "medium", "high"]
# Templates drop the reasoning of earlier turns. Those that can keep it have these switches.
KEEP_REASONING = {
    "preserve_thinking": True,
    "keep_past_thinking": True,
    "clear_thinking": False,
    "drop_thinking": False,
    "truncate_history_thinking": False,
}
VERBOSITY = {"low": "Keep your answers short.", "high": "Give full and detailed answers."}
_MEDIA = {
    **dict.fromkeys(("image", "image_url", "input_image"), "image"),
    **dict.fromkeys(("document", "file", "input_file"), "file"),
    **dict.fromkeys(("audio", "input_audio"), "audio"),
}


def placeholder(part: object) -> str | None:
    """For a part that is not text. A tool returns one unasked, so refusing would end the task."""
    kind = _MEDIA.get(str(part.get("type"))) if isinstance(part, Mapping) else None
    return kind and f"[{kind} left out: this model reads only text]"


def result_text(content: object) -> str:
    """Of a tool's result."""
    if isinstance(content, list):
        content = [placeholder(part) or part for part in content]
    return text_of(content or "")


def definitions(tools: Iterable[Tool]) -> str:
    """Deferred tools are described where they are loaded, so the prompt before stays the same."""
    lines = [json.dumps(tool.for_template()["function"], ensure_ascii=False) for tool in tools]
    return "\n".join(["You can now call these tools too:", *lines]) if lines else "No tool found."


@functools.lru_cache(64)  # An agent sends the same tools with every request.
def warn_left_out(kind: str) -> None:
    log.warning("A tool of type %a is left out of requests: Outsize cannot run it.", kind)
