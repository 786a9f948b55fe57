"""What all protocols' replies share. The same code makes a stream's events and a whole reply."""

from collections.abc import Iterable, Iterator
from typing import ClassVar, Generic, TypeVar

from outsize.engine.handle import RequestHandle
from outsize.engine.outputs import CompletionOutput
from outsize.server.encoding import Json
from outsize.server.errors import ApiError
from outsize.server.fields import GenerationRequest, ModelRequest
from outsize.text.parts import Part

Body = TypeVar("Body", bound=ModelRequest)


class Reply(Generic[Body]):
    """One protocol's response. Each step gives events to stream, and adds to the whole.

    An event is encoded before the next is asked for, so it may hold what will change.
    """

    in_lines: ClassVar[bool] = False  # Whether a stream is JSON Lines, and not server-sent events.

    def __init__(self, body: Body, handle: RequestHandle) -> None:
        self.body, self.handle = body, handle
        self.is_streamed = isinstance(body, GenerationRequest) and body.stream
        self.has_started = False  # Whether it has on another replica, whose work it carries on.
        self.new_id = handle.stamp.new_id

    async def collected(self) -> Json:
        """The whole, once the handle has been opened."""
        list(() if self.has_started else self.start())
        while not self.handle.finished:
            list(self.add(await self.handle.next()))
        list(self.end())
        return self.whole()

    def start(self) -> Iterable[Json]:
        return ()

    def add(self, delta: CompletionOutput) -> Iterable[Json]:
        return ()

    def end(self) -> Iterable[Json | str]:
        return ()

    def fail(self, error: ApiError) -> Json:
        """The event that ends a stream early."""
        return error.body()

    def whole(self) -> Json:
        raise NotImplementedError


class BlockReply(Reply[Body]):
    """A reply that is a list of blocks, each of reasoning, text or a call.

    There are events as a block opens, grows and closes. Only the last block is open.
    """

    def __init__(self, body: Body, handle: RequestHandle) -> None:
        super().__init__(body, handle)
        self._blocks: list[Json] = []
        self._kind, self._text = "", ""  # Of the open block. A call's text is its arguments.

    def add(self, delta: CompletionOutput) -> Iterator[Json]:
        for part in self.handle.parsers[0].add(delta.text, last=delta.finish_reason is not None):
            if part.kind == "call" or part.kind not in ("arguments", self._kind):
                yield from self._close() if self._blocks else ()
                self._kind, self._text = part.kind, ""
                yield from self._open(part)
            if part.kind != "call":
                self._text += part.text
                yield from self._grow(part.text)

    def _open(self, part: Part) -> Iterator[Json]:
        raise NotImplementedError

    def _grow(self, text: str) -> Iterator[Json]:
        raise NotImplementedError

    def _close(self) -> Iterator[Json]:
        raise NotImplementedError
