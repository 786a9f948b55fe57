"""Whether a model gains by a draft of its own: its layer for multi-token prediction, or if it
streams, a copy of itself in `q4`."""

from outsize.memory.weight import Role
from outsize.models.model import Model
from outsize.planning.needs import Needs
from outsize.planning.plan import Plan
from outsize.planning.planner import SHORTEST_CONTEXT
from outsize.system.sizes import MIB

TOKENS_A_ROUND = 5
LEAST_GAIN = 1.3
LEAST_STREAMED_BYTES = 256 * MIB  # Below this, overheads hide the drive.
LAYER_ACCEPTANCE = 0.8  # DeepSeek-AI (2024) measured 85 to 90%.
LEAST_LAYER_GAIN = 1.05  # Low, since neighbouring tokens share more experts than chance would.
STREAMING_COST = 10  # About how much longer a byte takes if it has to stream.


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


def draft_layer_pays(alone: Plan, beside: Plan, needs: Needs, layer: Model) -> bool:
    """By the bytes that are read to draft one token and verify it, under the plan with the layer.
    Two tokens use more experts than one, so it seldom pays where most of those stream."""
    experts, use = needs.pins.experts, needs.expert_use

    def step(plan: Plan, tokens: int) -> float:
        chance = 1 - (1 - use) ** tokens
        absent = (plan.experts - plan.cached_experts) * experts.slot_bytes
        read = needs.pins.scanned_bytes + chance * experts.count * experts.slot_bytes
        return read + STREAMING_COST * (plan.streamed + (chance - use) * absent)

    head = sum(weight.size for weight in needs.pins.dense if weight.role is Role.HEAD)
    drafting = head + sum(count * each.size * layer.use(each) for each, count in layer.kinds)
    gain = (1 + LAYER_ACCEPTANCE) * step(alone, 1) / (step(beside, 2) + drafting)
    return gain >= LEAST_LAYER_GAIN
