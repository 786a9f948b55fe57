"""What the engine that samples for RL asks of the memory that a trainer leaves between steps."""

from dataclasses import dataclass, replace

from outsize._native import PAGE_TOKENS
from outsize.errors import BudgetError
from outsize.memory import arena
from outsize.memory.kv_spill import spilled_page_bytes
from outsize.memory.pin_order import PinOrder
from outsize.planning import planner
from outsize.planning.needs import Needs
from outsize.planning.plan import Budget, Plan
from outsize.planning.planner import RING_SLOTS, STEP_TOKENS, Tier


@dataclass(frozen=True)
class RolloutNeeds:
    """The sizes of a step's rollouts."""

    needs: Needs
    in_ram: bool
    longest: int  # A prompt and its completion.
    prompts: int
    group: int
    prompt_tokens: int  # A mean.
    length: int  # Of a completion.
    observation_tokens: int = 0  # The most that an environment adds to each one's prompt.

    @property
    def pages(self) -> int:
        """For all of them at once."""
        shared = self.prompt_tokens // PAGE_TOKENS * len(self.needs.kv.groups.windows)
        own = self.needs.kv_pages(self.observation_tokens + self.length + PAGE_TOKENS)
        return self.prompts * (shared + self.group * own)

    @property
    def spill_bytes(self) -> int:
        """On the drive, for the longest."""
        return self.needs.kv_pages(self.longest) * spilled_page_bytes(self.needs.kv) * self.in_ram

    def plan(self, room: int, pins: PinOrder) -> Plan:
        """The engine's. `pins` has the weights that the trainer does not keep in the tier."""
        return planner.divide(replace(self.needs, pins=pins), *self._limits(room), 0)[0]

    def heap_sizes(self, trainer_ring: int) -> list[int]:
        """From room for them all, down to the least that works. If weights are swapped, the engine
        streams them, and in RAM it gets the room of the trainer's ring for that."""
        needs, rows, fewest = self.needs, self.prompts * self.group, STEP_TOKENS[-1]
        least = needs.least_bytes(fewest, RING_SLOTS[-1]) - trainer_ring * self.in_ram
        least = max(least, needs.full_workspace_bytes(fewest))
        least += planner.least_kv(needs, *self._limits(0)) + sum(needs.adapters)
        tokens = min((n for n in STEP_TOKENS if n >= max(rows, 64)), default=STEP_TOKENS[0])
        most = self.pages * needs.kv.page_bytes + needs.full_workspace_bytes(tokens)
        most += 2 * sum(needs.adapters)
        halves = (arena.footprint(most >> shift) for shift in range(8))
        return [*(size for size in halves if size > least), least]

    def passes(self, room: int) -> float:
        """Over the weights, in a step."""
        plan = self.plan(room, PinOrder([]))
        rows, prompt_tokens = self.prompts * self.group, self.prompts * self.prompt_tokens
        waves = max(1, self.pages / max(1, plan.kv_pages), rows / plan.step_tokens)
        return self.length * waves + prompt_tokens / plan.step_tokens

    def _limits(self, room: int) -> tuple[Budget, Tier]:
        def refuse(missing: int) -> BudgetError:
            return BudgetError(f"The rollouts need {missing:,} more bytes. Raise the budget.")

        return Budget(room, 0, 0, self.longest), Tier(room, self.spill_bytes, refuse, self.in_ram)
