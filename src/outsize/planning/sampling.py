"""What rollouts ask of the memory that the trainer lends them between its steps."""

from typing import NamedTuple

from outsize._native import PAGE_TOKENS
from outsize.memory import arena
from outsize.planning.needs import Needs
from outsize.planning.planner import STEP_TOKENS
from outsize.system.sizes import ceil_div


class Sampling(NamedTuple):
    needs: Needs
    longest: int  # A prompt and its completion.
    prompts: int  # In a step.
    group: int
    prompt_tokens: int  # A mean.
    length: int  # Of a completion.

    @property
    def pages(self) -> int:
        """For all of a step's rollouts at once."""
        own = self.group * (ceil_div(self.length, PAGE_TOKENS) + 1 + self.needs.kv.state_pages)
        return self.prompts * (self.prompt_tokens // PAGE_TOKENS + own)

    def loans(self) -> list[int]:
        """From room for them all, down to room for the longest."""
        needs, rows = self.needs, self.prompts * self.group
        least = needs.kv_bytes(self.longest) + needs.full_workspace_bytes(STEP_TOKENS[-1])
        tokens = min((n for n in STEP_TOKENS if n >= max(rows, 64)), default=STEP_TOKENS[0])
        most = needs.kv_bytes(self.pages * PAGE_TOKENS) + needs.full_workspace_bytes(tokens)
        halves = (arena.footprint(most >> shift) for shift in range(8))
        return [*(size for size in halves if size > least), least]

    def passes(self, loan: int) -> float:
        """Over the weights, in a step."""
        tokens, _, pages = divide_loan(self.needs, loan, self.longest)
        waves = max(1, self.pages / pages, self.prompts * self.group / tokens)
        return self.length * waves + self.prompts * self.prompt_tokens / tokens


def divide_loan(needs: Needs, size: int, longest: int) -> tuple[int, int, int]:
    """The tokens of a pass, the room for their activations, and the number of KV pages."""
    room = min(size - needs.kv_bytes(longest), size // 3)
    tokens = next(
        (n for n in STEP_TOKENS if needs.full_workspace_bytes(n) <= room), STEP_TOKENS[-1]
    )
    workspace = needs.full_workspace_bytes(tokens)
    return tokens, workspace, (size - workspace) // needs.kv.page_bytes
