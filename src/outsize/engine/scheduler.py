"""Chooses each step's tokens: first come, first served, within a token budget."""

from collections import deque
from typing import NamedTuple

from outsize.engine.prefix_cache import PrefixCache
from outsize.engine.request import Choice


class Work(NamedTuple):
    choice: Choice
    start: int
    end: int


class Scheduler:
    def __init__(self, cache: PrefixCache, step_tokens: int) -> None:
        self.cache = cache
        self.step_tokens = step_tokens
        self.waiting: deque[Choice] = deque()
        self.running: list[Choice] = []  # Oldest first. Only the last can be in mid-prompt.
        self.preemptions = 0

    def schedule(self) -> list[Work]:
        work: list[Work] = []
        budget, preemptions = self.step_tokens, self.preemptions
        while budget:
            if len(work) < len(self.running):
                if not self.cache.grow(self.running[len(work)]):
                    self._preempt_youngest()
                    continue
            elif self.preemptions > preemptions or not self._admit():
                break
            choice = self.running[len(work)]
            end = min(len(choice.tokens), choice.computed + budget)
            self.cache.publish(choice, end)
            work.append(Work(choice, choice.computed, end))
            budget -= end - choice.computed
        return work

    def drop_finished(self, also_waiting: bool = False) -> None:
        for choice in self.running:
            if choice.output.finished():
                self.cache.release(choice)
        self.running = [choice for choice in self.running if not choice.output.finished()]
        if also_waiting:
            self.waiting = deque(choice for choice in self.waiting if not choice.output.finished())

    def _admit(self) -> bool:
        if not self.waiting or not self.cache.admit(self.waiting[0]):
            return False
        choice = self.waiting.popleft()
        self.running.append(choice)
        if choice.output.index == 0 and not choice.output.token_ids:
            choice.request.result.num_cached_tokens = choice.computed
        return True

    def _preempt_youngest(self) -> None:
        """It keeps its tokens, and recomputes whatever the prefix cache has lost by its turn."""
        choice = self.running.pop()
        self.cache.release(choice)
        self.waiting.appendleft(choice)
        self.preemptions += 1
