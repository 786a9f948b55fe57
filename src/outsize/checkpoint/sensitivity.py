"""Which projections keep 8 bits under `q4`. It goes by their place, so a plan needs no weights."""

from collections.abc import Iterable

from outsize.formats.layouts import Format
from outsize.memory.weight import Role, Weight

WIDE_SHARE = 0.05  # Of the narrow matrices' parameters. They then average 4.7 bits.
# A few rows each, which scale whole heads, experts or streams.
_GATES = tuple(
    f".{name}.weight"
    for name in (
        "in_proj_a",
        "in_proj_b",
        "in_proj_ba",
        "b_proj",
        "shared_expert_gate",
        "block_inject_weight",
    )
)


class Mix:
    """Lays out a model's weights at one precision."""

    def __init__(self, weights: Iterable[Weight], precision: str) -> None:
        self._precision = precision
        self._wide = _kept_wide(weights) if precision == "q4" else set()

    def lay_out(self, name: str, shape: tuple[int, ...], role: Role, source: Format) -> Weight:
        precision = "q8" if name in self._wide else self._precision
        return Weight.lay_out(name, shape, role, source, precision)


def _kept_wide(weights: Iterable[Weight]) -> set[str]:
    """For its size, rounding costs most in the outputs of the last block and the second, where the
    largest activations come and go (Sun et al., 2024), and then in the value projections."""
    narrow = [weight for weight in weights if weight.role in (Role.PROJECTION, Role.EXPERT)]
    dense = [weight for weight in narrow if weight.role is Role.PROJECTION]
    values = [weight for weight in dense if weight.name.endswith(".v_proj.weight")]
    outputs = [weight for weight in dense if weight.name.endswith(".down_proj.weight")]
    inwards = sorted(
        range(len(values)), key=lambda layer: min(layer + 0.5, len(values) - 1 - layer)
    )
    names = {weight.name for weight in dense if weight.name.endswith(_GATES)}
    room = WIDE_SHARE * sum(weight.parameters for weight in narrow)
    for weight in (*outputs[-1:], *outputs[1:2], *(values[layer] for layer in inwards)):
        if weight.parameters <= room and weight.name not in names:
            names.add(weight.name)
            room -= weight.parameters
    return names
