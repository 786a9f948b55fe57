"""The reply of `/v1/messages`: a list of blocks, and the events that build it."""

import base64
import json
from collections.abc import Iterator
from contextlib import suppress

from outsize.server.encoding import Json
from outsize.server.errors import ApiError
from outsize.server.processor import PreparedRequest
from outsize.server.protocols.fields import new_id
from outsize.server.worker import OutputDelta
from outsize.text.parts import Part

# For each kind of part: its block's type, its delta's type, and the field that grows.
_BLOCKS = {
    "reasoning": ("thinking", "thinking_delta", "thinking"),
    "text": ("text", "text_delta", "text"),
    "arguments": ("tool_use", "input_json_delta", "partial_json"),
}
_SIGNED = "outsize:"


class MessagesReply:
    """Hidden reasoning travels in its block's signature, and so returns to the prompt."""

    def __init__(self, job: PreparedRequest, shows_reasoning: bool) -> None:
        self._shows_reasoning = shows_reasoning
        self._job, self._id, self._splitter = job, new_id("msg_"), job.splitter()
        self._blocks: list[Json] = []
        self._ending: Json = {"stop_reason": None, "stop_sequence": None}

    def start(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.whole()}

    def add(self, piece: OutputDelta) -> Iterator[Json]:
        for part in self._splitter.add(piece.text, last=piece.finish_reason is not None):
            yield from self._add_part(part)
        if piece.finish_reason == "length":
            self._ending["stop_reason"] = "max_tokens"
        elif isinstance(piece.stop_reason, str):
            self._ending = {"stop_reason": "stop_sequence", "stop_sequence": piece.stop_reason}
        elif piece.finish_reason:
            called = any(block["type"] == "tool_use" for block in self._blocks)
            self._ending["stop_reason"] = "tool_use" if called else "end_turn"

    def end(self) -> Iterator[Json]:
        yield from self._close_block()
        yield {"type": "message_delta", "delta": self._ending, "usage": self._usage()}
        yield {"type": "message_stop"}

    def fail(self, error: ApiError) -> Json:
        return error.body()

    def whole(self) -> Json:
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self._job.model}
        content = [self._finished(block) for block in self._blocks]
        return {**head, "content": content, **self._ending, "usage": self._usage()}

    def _add_part(self, part: Part) -> Iterator[Json]:
        kind, delta, field = _BLOCKS["arguments" if part.kind == "call" else part.kind]
        if part.kind == "call" or not self._blocks or self._blocks[-1]["type"] != kind:
            yield from self._close_block()
            block = {"type": kind, field: ""}
            if part.kind == "call":
                block |= {"id": new_id("toolu_"), "name": part.text}
            self._blocks.append(block)
            yield self._event("start", content_block=self._finished(block))
        if part.kind != "call":
            self._blocks[-1][field] += part.text
            if self._shows_reasoning or part.kind != "reasoning":
                yield self._event("delta", delta={"type": delta, field: part.text})

    def _close_block(self) -> Iterator[Json]:
        for block in self._blocks[-1:]:
            if block["type"] == "thinking" and (signature := self._finished(block)["signature"]):
                yield self._event(
                    "delta", delta={"type": "signature_delta", "signature": signature}
                )
            yield self._event("stop")

    def _finished(self, block: Json) -> Json:
        if block["type"] == "text":
            return dict(block)
        if block["type"] == "thinking":
            if self._shows_reasoning or not block["thinking"]:
                return block | {"signature": ""}
            signature = _SIGNED + base64.b64encode(block["thinking"].encode()).decode()
            return block | {"thinking": "", "signature": signature}
        try:
            given = json.loads(block["partial_json"])
        except (ValueError, RecursionError):  # Not begun, or cut off.
            given = {}
        return {"type": "tool_use", "id": block["id"], "name": block["name"], "input": given}

    def _event(self, name: str, **fields: object) -> Json:
        return {"type": f"content_block_{name}", "index": len(self._blocks) - 1, **fields}

    def _usage(self) -> Json:
        job = self._job
        return {
            "input_tokens": job.prompt_tokens - job.cached_tokens,
            "cache_read_input_tokens": job.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": job.reply_tokens,
        }


def reasoning_in(block: Json) -> object:
    """Of a thinking block that comes back. Another server's signature says nothing."""
    if (signature := str(block.get("signature"))).startswith(_SIGNED):
        with suppress(ValueError):
            return base64.b64decode(signature.removeprefix(_SIGNED)).decode()
    return block.get("thinking")
