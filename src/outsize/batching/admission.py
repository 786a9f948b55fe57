"""How many of a batch's requests run at once."""

from collections.abc import Sequence

from outsize._native import PAGE_TOKENS
from outsize.engine.handle import RequestHandle
from outsize.planning.plan import Plan

FIRST_GUESS_TOKENS = 256  # The length of a reply, until some have ended.


class Admission:
    """As many as the KV cache will hold once their replies are of the usual length. With more, the
    scheduler would preempt some, and their prompts would be computed again."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._pages = plan, dict[RequestHandle, int]()
        self._last_prompt: Sequence[int] = ()
        self._replies, self._reply_tokens = 1, FIRST_GUESS_TOKENS

    def admit(self, handle: RequestHandle) -> bool:
        """One alone always is."""
        pages = self._expected_pages(handle)
        sequences = sum(len(each.sequences) for each in (*self._pages, handle))
        fits = sum(self._pages.values()) + pages <= self._plan.kv_pages
        if self._pages and not (fits and sequences <= self._plan.step_tokens):
            return False
        self._pages[handle] = pages
        self._last_prompt = handle.requests[-1].result.prompt_token_ids
        return True

    def release(self, handle: RequestHandle) -> None:
        del self._pages[handle]
        self._replies += len(handle.sequences) * (not handle.is_pooled)
        self._reply_tokens += handle.usage()[2]

    def _expected_pages(self, handle: RequestHandle) -> int:
        """What a prompt shares with the one before it is held already."""
        pages, before, pages_for = 0, self._last_prompt, self._plan.kv_groups.pages_for
        for request in handle.requests:
            prompt = request.result.prompt_token_ids
            reply = min(request.max_tokens, self._reply_tokens // self._replies)
            whole = pages_for(len(prompt) + reply)
            pages += whole + (request.params.n - 1) * pages_for(reply + PAGE_TOKENS)
            pages -= min(whole - 1, _shared(prompt, before) // PAGE_TOKENS)
            before = prompt
        return pages


def _shared(first: Sequence[int], second: Sequence[int]) -> int:
    differing = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
