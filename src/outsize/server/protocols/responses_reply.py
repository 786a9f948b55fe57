"""The reply of `/v1/responses`: a list of items, and the events that build it."""

import itertools
import time
from collections.abc import Iterator
from contextlib import suppress

from pydantic_core import from_json

from outsize.server.encoding import Json
from outsize.server.errors import ApiError
from outsize.server.processor import PreparedRequest
from outsize.server.protocols.fields import new_id
from outsize.server.protocols.responses_tools import INPUT, Toolbox
from outsize.server.worker import OutputDelta
from outsize.text.parts import Part

# For each kind of part: its item's type, and the name of its events.
_ITEMS = {
    "reasoning": ("reasoning", "reasoning_text"),
    "text": ("message", "output_text"),
    "call": ("function_call", "function_call_arguments"),
}
# For each type of call: how its ids begin, and the field that is yet to be filled.
_CALLS: dict[str, tuple[str, Json]] = {
    "function_call": ("fc_", {"arguments": ""}),
    "custom_tool_call": ("ctc_", {"input": ""}),
    "tool_search_call": ("tsc_", {"arguments": {}}),
}


class ResponsesReply:
    def __init__(self, job: PreparedRequest, toolbox: Toolbox, echoed: Json) -> None:
        """`echoed` has the request's fields that the reply repeats."""
        self._calls = toolbox.calls
        self._job, self._splitter, self._numbers = job, job.splitter(), itertools.count()
        self._items: list[Json] = []
        self._kind, self._text = "", ""  # Of the open item.
        self._reasoning_tokens = 0
        params = job.requests[0].params
        self._response: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "model": job.model,
            "output": self._items,
            "metadata": {},
            "temperature": params.temperature,
            "top_p": params.top_p,
            **echoed,
        }

    def start(self) -> Iterator[Json]:
        for name in "created", "in_progress":
            yield self._event(name, response=self._response)

    def add(self, piece: OutputDelta) -> Iterator[Json]:
        for part in self._splitter.add(piece.text, last=piece.finish_reason is not None):
            yield from self._add_part(part)
        self._reasoning_tokens += len(piece.token_ids) * (self._kind == "reasoning")
        if piece.finish_reason == "length":
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}

    def end(self) -> Iterator[Json]:
        job, status = (
            self._job,
            "incomplete" if self._response["incomplete_details"] else "completed",
        )
        yield from self._close_item(status)
        self._response["status"] = status
        self._response["usage"] = {
            "input_tokens": job.prompt_tokens,
            "input_tokens_details": {"cached_tokens": job.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": job.reply_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": job.prompt_tokens + job.reply_tokens,
        }
        yield self._event(status, response=self._response)

    def fail(self, error: ApiError) -> Json:
        fault = {"code": "server_error", "message": str(error)}
        return self._event("failed", response=self._response | {"status": "failed", "error": fault})

    def whole(self) -> Json:
        return self._response

    def _add_part(self, part: Part) -> Iterator[Json]:
        kind = "call" if part.kind == "arguments" else part.kind
        if part.kind == "call" or kind != self._kind:
            yield from self._close_item("completed")
            self._kind, self._text = kind, ""
            self._items.append(self._new_item(part))
            yield self._item_event("output_item.added", item=self._items[-1])
            if kind != "call":
                yield self._content_event("content_part.added", part=self._content())
        if part.kind != "call":
            self._text += part.text
            # The other kinds of call are taken out of their JSON once that is whole.
            if self._items[-1]["type"] == _ITEMS[kind][0]:
                yield self._text_event("delta", delta=part.text)

    def _close_item(self, status: str) -> Iterator[Json]:
        if not self._items:
            return
        item = self._items[-1]
        if item["type"] == "custom_tool_call":
            item["input"] = text = str(_arguments(self._text).get(INPUT, ""))
            yield self._content_event("custom_tool_call_input.delta", delta=text)
            yield self._content_event("custom_tool_call_input.done", input=text)
        elif item["type"] == "tool_search_call":
            item["arguments"] = _arguments(self._text)
        elif self._kind == "call":
            item["arguments"] = self._text
            yield self._text_event("done", name=item["name"], arguments=self._text)
        else:
            item["content"] = [self._content()]
            yield self._text_event("done", text=self._text)
            yield self._content_event("content_part.done", part=self._content())
        item["status"] = status
        yield self._item_event("output_item.done", item=item)

    def _new_item(self, part: Part) -> Json:
        item: Json = {"type": _ITEMS[part.kind][0], "status": "in_progress"}
        if part.kind == "call":
            item |= self._calls.get(part.text, {"name": part.text})
            prefix, blank = _CALLS[item["type"]]
            return item | {"id": new_id(prefix), "call_id": new_id("call_")} | blank
        if part.kind == "text":
            return item | {"id": new_id("msg_"), "role": "assistant", "content": []}
        return item | {"id": new_id("rs_"), "summary": [], "content": []}

    def _content(self) -> Json:
        content = {"type": _ITEMS[self._kind][1], "text": self._text}
        return content | {"annotations": [], "logprobs": []} if self._kind == "text" else content

    def _text_event(self, stage: str, **fields: object) -> Json:
        logprobs: Json = {"logprobs": []} if self._kind == "text" else {}
        return self._content_event(f"{_ITEMS[self._kind][1]}.{stage}", **fields, **logprobs)

    def _content_event(self, event: str, /, **fields: object) -> Json:
        place = {} if self._kind == "call" else {"content_index": 0}
        return self._item_event(event, item_id=self._items[-1]["id"], **place, **fields)

    def _item_event(self, event: str, /, **fields: object) -> Json:
        return self._event(event, output_index=len(self._items) - 1, **fields)

    def _event(self, event: str, /, **fields: object) -> Json:
        head = {"type": f"response.{event}", "sequence_number": next(self._numbers)}
        return head | fields


def _arguments(text: str) -> Json:
    """As much of them as was written."""
    with suppress(ValueError):
        if isinstance(given := from_json(text, allow_partial="trailing-strings"), dict):
            return given
    return {}
