"""The part of `--ram` that is kept for requests. Each is charged before it is accepted."""

import ctypes
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from outsize import _native
from outsize.engine.request import Request
from outsize.engine.scores import scores_bytes
from outsize.engine.stamp import Stamp
from outsize.memory import usage
from outsize.server.errors import ApiError
from outsize.server.response_store import ResponseStore
from outsize.system.sizes import KIB, MIB, format_size
from outsize.text.grammar import Grammar

RESERVE_BYTES = 96 * MIB  # The least that is kept by default.
MAX_BODY_BYTES = 8 * MIB  # What that is enough to parse.
# A character takes up to 4 bytes, and rendering a chat makes several copies of its text.
_BYTES_TO_RENDER_A_CHAR = 24
# Few replies reach their limit, so only this much of each counts against other requests.
_USUAL_REPLY_TOKENS = 256
_CHOICE_BYTES = 4 * KIB
_REPLY_TOKEN_BYTES = 96  # Its id in two lists, and its text in the engine and in the reply.
_GRAMMAR_BYTES_PER_CHAR = 128  # What llguidance compiles it to.
_BAD_WORD_BYTES_PER_CHAR = 160
_TRIM_BYTES = 4 * MIB
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # glibc's numbers.


def default_reserve(ram: int | None) -> int:
    available = usage.available_bytes()
    return max(RESERVE_BYTES, min(ram or available, available) // 64)


def share_one_heap() -> None:
    """Gives all threads one heap. In glibc each has its own, which keeps the most it ever held."""
    with suppress(AttributeError):  # Other C libraries have no such settings.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_THRESHOLD, _TRIM_BYTES)
        mallopt(_M_TRIM_THRESHOLD, 2 * _TRIM_BYTES)


class RequestBudget:
    """The memory that is kept for requests.

    Half is for those that are open, and stored responses may use what they leave of it. The rest is
    for the one that is being parsed and tokenized.
    """

    def __init__(self, reserve: int = RESERVE_BYTES) -> None:
        self.takes_images, self.largest_body, self._reserve = False, MAX_BODY_BYTES, reserve
        self.capacity = reserve // 2
        self.largest = self.capacity * 3 // 4  # So that no request shuts the others out.
        self.longest_text = (reserve - self.capacity) // _BYTES_TO_RENDER_A_CHAR
        self._used = self._freed = 0
        self._lock = threading.Lock()
        self.responses = ResponseStore(self.capacity // 2, lambda: self.capacity - self._used)

    def allow_images(self) -> None:
        """Text never needs a larger body, but those do."""
        self.takes_images = True
        self.largest_body = MAX_BODY_BYTES * self._reserve // RESERVE_BYTES

    def take(self, size: int) -> None:
        """Takes memory, or with a negative size gives it back."""
        with self._lock:
            if size > 0 and self._used + size > self.capacity:
                raise ApiError(429, "Too many large requests are open. Try again soon.")
            self._used += size
            self._freed -= min(size, 0)
        self.responses.make_room()

    def trim(self) -> None:
        """Once much has been freed, hands it back to the system."""
        if self._freed >= _TRIM_BYTES:
            self._freed = 0
            _native.trim_heap()


class Account:
    """What one request holds of the budget, and what each of its parts costs while it is open."""

    def __init__(self, budget: RequestBudget) -> None:
        self.budget = budget
        self.held = 0
        self.stamp, self.responses = Stamp(), budget.responses  # An ingress may supply these two.

    @property
    def room(self) -> int:
        """What it might still take, if it were alone."""
        return self.budget.largest - self.held

    def _check(self, size: int, what: str) -> None:
        if size > self.room:
            raise ApiError(
                400,
                f"With its {what}, the request would take {format_size(self.held + size)}, over "
                f"the limit of {format_size(self.budget.largest)}. Ask for less at a time, or "
                "raise --request-memory.",
                "request_too_large",
            )

    def charge(self, size: int, what: str) -> None:
        self._check(size, what)
        self.budget.take(size)
        self.held += size

    @contextmanager
    def borrowing(self, size: int, what: str) -> Iterator[None]:
        """A charge that lasts only for some work."""
        self.charge(size, what)
        try:
            yield
        finally:
            self.charge(-size, what)

    def charge_bad_words(self, words: Sequence[str]) -> None:
        self.charge(_BAD_WORD_BYTES_PER_CHAR * sum(map(len, words)), "bad_words")

    def charge_grammar(self, grammar: Grammar | None) -> None:
        if grammar:
            grammar.check_size()
            self.charge(_GRAMMAR_BYTES_PER_CHAR * len(grammar.rules), "schemas")

    def charge_prompt(self, request: Request) -> None:
        """Charges for a prompt. Each choice has its own list of the tokens, and of their pages."""
        params, prompt = request.params, request.result.prompt_token_ids
        each = 13 + 10 * params.n
        if params.prompt_logprobs is not None:
            each += scores_bytes(params.prompt_logprobs)
        fixed = _CHOICE_BYTES * params.n + 8 * len(params.logit_bias or ())
        self.charge(fixed + each * len(prompt) + 32 * len(set(prompt)), "prompts and choices")

    def charge_replies(self, requests: Sequence[Request]) -> None:
        """Charges for the replies. With no `max_tokens`, they end where the memory would."""
        params = requests[0].params
        scores = 0 if params.logprobs is None else scores_bytes(params.logprobs)
        each = (_REPLY_TOKEN_BYTES + scores) * params.n
        if params.max_tokens is None:
            room = max(_USUAL_REPLY_TOKENS, self.room // (each * len(requests)))
            for request in requests:
                request.max_tokens = min(request.max_tokens, room)
        what = "choices, max_tokens and logprobs"
        self._check(each * sum(request.max_tokens for request in requests), what)
        self.charge(each * sum(min(r.max_tokens, _USUAL_REPLY_TOKENS) for r in requests), what)

    def hand_over(self) -> "Account":
        """Moves all that it holds to a new account, for work that outlives its request."""
        heir = Account(self.budget)
        heir.held, self.held = self.held, 0
        return heir

    def clear(self) -> None:
        self.budget.take(-self.held)
        self.held = 0
