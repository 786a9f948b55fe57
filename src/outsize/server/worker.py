"""The engines' thread as a server has it: with a bounded queue, and metrics."""

from outsize.engine.group import EngineGroup
from outsize.engine.handle import RequestHandle
from outsize.engine.request import Request
from outsize.engine.worker import Worker
from outsize.server.errors import ApiError
from outsize.server.metrics import ServerMetrics


class ServerWorker(Worker):
    """A call for embeddings or scores takes one place in the queue, however many texts it has."""

    def __init__(self, group: EngineGroup, max_queue: int) -> None:
        super().__init__(group)
        self.metrics, self.max_queue = ServerMetrics(group), max_queue

    def check_size(self, choices: int) -> None:
        if choices > (limit := self.max_queue):
            raise ApiError(400, f"Prompts times n is {choices}, over the limit of {limit}.")

    def check_room(self, choices: int) -> None:
        self.check_running()
        if sum(map(_places, self.handles)) + choices > self.max_queue:
            raise ApiError(429, "The server's queue is full. Try again soon.", "queue_full")

    def open(self, handle: RequestHandle) -> None:
        self.check_room(_places(handle))
        super().open(handle)

    def _stopped(self) -> Exception:
        return ApiError(503, "The engine has failed, and the server is stopping. See its log.")

    def _count_token(self, request: Request, choice: int) -> None:
        self.metrics.count_token(request, choice)

    def _count_finished(self, request: Request) -> None:
        self.metrics.count_finished(request)


def _places(handle: RequestHandle) -> int:
    return 1 if handle.is_pooled else len(handle.sequences)
