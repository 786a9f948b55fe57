"""Whether a model that streams gains by keeping a copy of itself in `q4`, as its own draft."""

from outsize.planning.needs import Needs
from outsize.planning.plan import Plan
from outsize.planning.planner import SHORTEST_CONTEXT
from outsize.system.sizes import MIB

TOKENS_A_ROUND = 5
LEAST_GAIN = 1.3
LEAST_STREAMED_BYTES = 256 * MIB  # Below this, overheads hide the drive.


def self_draft_pays(plan: Plan, needs: Needs, size: int) -> bool:
    """A draft of `size` bytes displaces as many of the model's. Drafting a round takes about as
    long as streaming what one token uses of it. Verifying one reads all its tokens' experts."""
    least = needs.pins.required_bytes + plan.ring + plan.workspace + plan.adapters
    least += needs.kv_bytes(min(SHORTEST_CONTEXT, plan.max_model_len))
    if size + least > plan.capacity or plan.streamed < LEAST_STREAMED_BYTES:
        return False
    use = needs.expert_use or 1
    verifying = (plan.streamed / use + size) * (1 - (1 - use) ** TOKENS_A_ROUND)
    return TOKENS_A_ROUND * plan.streamed >= LEAST_GAIN * (verifying + use * size)
