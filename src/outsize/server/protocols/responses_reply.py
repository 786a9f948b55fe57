"""The reply of `/v1/responses`."""

import itertools
import time
from collections.abc import Iterator

from outsize.server.encoding import Json
from outsize.server.errors import ApiError
from outsize.server.handle import OutputDelta, RequestHandle
from outsize.server.protocols.responses import ResponsesRequest
from outsize.server.protocols.responses_tools import INPUT
from outsize.server.replies import BlockReply, new_id
from outsize.text.messages import arguments_object
from outsize.text.parts import Part

_ECHOED = {"instructions", "max_tokens", "parallel_tool_calls"}
# For each kind of block: its item's type, and the name of its events.
_KINDS = {
    "reasoning": ("reasoning", "reasoning_text"),
    "text": ("message", "output_text"),
    "call": ("function_call", "function_call_arguments"),
}
# For each type of item: how its ids begin, and the fields of an empty one.
_ITEMS: dict[str, tuple[str, Json]] = {
    "reasoning": ("rs_", {"summary": [], "content": []}),
    "message": ("msg_", {"role": "assistant", "content": []}),
    "function_call": ("fc_", {"arguments": ""}),
    "custom_tool_call": ("ctc_", {"input": ""}),
    "tool_search_call": ("tsc_", {"arguments": {}}),
}


class ResponsesReply(BlockReply[ResponsesRequest]):
    """A response of output items, which also repeats some of the request's fields."""

    def __init__(self, body: ResponsesRequest, handle: RequestHandle) -> None:
        super().__init__(body, handle)
        self._numbers, self._reasoning_tokens = itertools.count(), 0
        params = handle.requests[0].params
        choice = body.model_dump(include={"tool_choice"}, exclude_unset=True)
        self._response: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "model": handle.model,
            "output": self._blocks,
            "metadata": {},
            "temperature": params.temperature,
            "top_p": params.top_p,
            "tool_choice": choice.get("tool_choice", "auto"),
            "tools": body.tool_set.echoed,
            **body.model_dump(include=_ECHOED, by_alias=True),
        }

    def start(self) -> Iterator[Json]:
        for name in "created", "in_progress":
            yield self._event(name, response=self._response)

    def add(self, delta: OutputDelta) -> Iterator[Json]:
        yield from super().add(delta)
        self._reasoning_tokens += len(delta.token_ids) * (self._kind == "reasoning")

    def end(self) -> Iterator[Json]:
        status = "completed"
        if self.handle.outputs[0].finish_reason == "length":
            status = "incomplete"
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        yield from self._close(status) if self._blocks else ()
        prompt, cached, reply = self.handle.usage()
        self._response["status"] = status
        self._response["usage"] = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": reply,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": prompt + reply,
        }
        yield self._event(status, response=self._response)

    def fail(self, error: ApiError) -> Json:
        fault = {"code": "server_error", "message": str(error)}
        return self._event("failed", response=self._response | {"status": "failed", "error": fault})

    def whole(self) -> Json:
        return self._response

    def _open(self, part: Part) -> Iterator[Json]:
        item: Json = {"type": _KINDS[part.kind][0], "status": "in_progress"}
        if part.kind == "call":
            item |= self.body.tool_set.calls[part.text] | {"call_id": new_id("call_")}
        prefix, empty = _ITEMS[item["type"]]
        self._blocks.append(item | empty | {"id": new_id(prefix)})
        yield self._item_event("output_item.added", item=self._blocks[-1])
        if part.kind != "call":
            yield self._content_event("content_part.added", part=self._content())

    def _grow(self, text: str) -> Iterator[Json]:
        # The other kinds of call are taken out of their JSON once that is whole.
        if self._blocks[-1]["type"] == _KINDS[self._kind][0]:
            yield self._text_event("delta", delta=text)

    def _close(self, status: str = "completed") -> Iterator[Json]:
        item = self._blocks[-1]
        if item["type"] == "custom_tool_call":
            item["input"] = text = str(arguments_object(self._text).get(INPUT, ""))
            yield self._content_event("custom_tool_call_input.delta", delta=text)
            yield self._content_event("custom_tool_call_input.done", input=text)
        elif item["type"] == "tool_search_call":
            item["arguments"] = arguments_object(self._text)
        elif self._kind == "call":
            item["arguments"] = self._text
            yield self._text_event("done", name=item["name"], arguments=self._text)
        else:
            item["content"] = [self._content()]
            yield self._text_event("done", text=self._text)
            yield self._content_event("content_part.done", part=self._content())
        item["status"] = status
        yield self._item_event("output_item.done", item=item)

    def _content(self) -> Json:
        content = {"type": _KINDS[self._kind][1], "text": self._text}
        return content | {"annotations": [], "logprobs": []} if self._kind == "text" else content

    def _text_event(self, stage: str, **fields: object) -> Json:
        logprobs: Json = {"logprobs": []} if self._kind == "text" else {}
        return self._content_event(f"{_KINDS[self._kind][1]}.{stage}", **fields, **logprobs)

    def _content_event(self, event: str, /, **fields: object) -> Json:
        place = {} if self._kind == "call" else {"content_index": 0}
        return self._item_event(event, item_id=self._blocks[-1]["id"], **place, **fields)

    def _item_event(self, event: str, /, **fields: object) -> Json:
        return self._event(event, output_index=len(self._blocks) - 1, **fields)

    def _event(self, event: str, /, **fields: object) -> Json:
        return {"type": f"response.{event}", "sequence_number": next(self._numbers), **fields}
