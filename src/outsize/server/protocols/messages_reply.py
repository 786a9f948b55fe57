"""The reply of Anthropic's `/v1/messages`."""

import base64
import json
from collections.abc import Iterator
from contextlib import suppress

from outsize.server.encoding import Json
from outsize.server.handle import RequestHandle
from outsize.server.protocols.messages import SIGNATURE_PREFIX, MessagesRequest
from outsize.server.replies import BlockReply, new_id
from outsize.text.parts import Part

# For each kind of block: an empty one, the type of its deltas, and their field.
_BLOCKS: dict[str, tuple[Json, str, str]] = {
    "reasoning": ({"type": "thinking", "thinking": "", "signature": ""}, "thinking", "thinking"),
    "text": ({"type": "text", "text": ""}, "text", "text"),
    "call": ({"type": "tool_use", "input": {}}, "input_json", "partial_json"),
}


class MessagesReply(BlockReply[MessagesRequest]):
    """A message of content blocks. Hidden reasoning travels in its block's signature."""

    def __init__(self, body: MessagesRequest, handle: RequestHandle) -> None:
        super().__init__(body, handle)
        is_shown = not body.thinking or body.thinking.display == "summarized"
        self._hidden = None if is_shown else "reasoning"  # The kind of block.
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant"}
        self._ending: Json = {"stop_reason": None, "stop_sequence": None}

    def start(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.whole()}

    def end(self) -> Iterator[Json]:
        yield from self._close() if self._blocks else ()
        (output,) = self.handle.outputs
        if output.finish_reason == "length":
            self._ending["stop_reason"] = "max_tokens"
        elif isinstance(output.stop_reason, str):
            self._ending = {"stop_reason": "stop_sequence", "stop_sequence": output.stop_reason}
        else:
            called = any(block["type"] == "tool_use" for block in self._blocks)
            self._ending["stop_reason"] = "tool_use" if called else "end_turn"
        yield {"type": "message_delta", "delta": self._ending, "usage": self._usage()}
        yield {"type": "message_stop"}

    def whole(self) -> Json:
        message = {**self._head, "model": self.handle.model, "content": self._blocks}
        return message | self._ending | {"usage": self._usage()}

    def _open(self, part: Part) -> Iterator[Json]:
        call = {"id": new_id("toolu_"), "name": part.text} if part.kind == "call" else {}
        self._blocks.append(_BLOCKS[part.kind][0] | call)
        yield self._event("start", content_block=self._blocks[-1])

    def _grow(self, text: str) -> Iterator[Json]:
        if self._kind != self._hidden:
            _, kind, field = _BLOCKS[self._kind]
            yield self._event("delta", delta={"type": f"{kind}_delta", field: text})

    def _close(self) -> Iterator[Json]:
        block = self._blocks[-1]
        if self._kind == "call":
            with suppress(ValueError, RecursionError):  # It may have been cut off.
                block["input"] = json.loads(self._text)
        elif self._kind == self._hidden:
            signature = SIGNATURE_PREFIX + base64.b64encode(self._text.encode()).decode()
            block["signature"] = signature
            yield self._event("delta", delta={"type": "signature_delta", "signature": signature})
        else:
            block[block["type"]] = self._text
        yield self._event("stop")

    def _event(self, name: str, **fields: object) -> Json:
        return {"type": f"content_block_{name}", "index": len(self._blocks) - 1, **fields}

    def _usage(self) -> Json:
        prompt, cached, reply = self.handle.usage()
        return {
            "input_tokens": prompt - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": reply,
        }
