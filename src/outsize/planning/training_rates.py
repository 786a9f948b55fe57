"""How long the arithmetic of training takes, from the rates of a processor's matmuls."""

from collections.abc import Callable

from outsize.formats.layouts import F32, Format
from outsize.memory.weight import Role
from outsize.models.model import Model
from outsize.planning.forecast import ATTENTION_EFFICIENCY
from outsize.planning.probe import ComputeRates

_IN_BLOCKS = Role.PROJECTION, Role.LATENT, Role.EXPERT
_ATTENTION_BACKWARDS = 2.5  # Five matmuls, to the forward pass's two.


def arithmetic_seconds(
    model: Model,
    probe: Callable[[Format], ComputeRates],
    attention_rate: float | None,
    trains_weights: bool,
    sequence_tokens: float,
) -> tuple[float, float, float]:
    """The first three of `Rates`. Forward matmuls are in the weights' formats, and backward ones
    in fp32. Attention's rate is estimated, unless it has been probed."""
    formats = {F32, *(w.format for w, _ in model.kinds if w.role in (*_IN_BLOCKS, Role.HEAD))}
    rates = {format: probe(format).operations_per_second for format in formats}

    def seconds(*roles: Role, format: Format | None = None) -> float:
        own = (
            (weight, count * weight.uses) for weight, count in model.kinds if weight.role in roles
        )
        return sum(2 * n * model.use(w) * w.parameters / rates[format or w.format] for w, n in own)

    seen = len(model.blocks) * model.hidden_size * sequence_tokens
    attention = 2 * seen / (attention_rate or ATTENTION_EFFICIENCY * rates[F32])
    matmuls = 1 + trains_weights
    return (
        seconds(*_IN_BLOCKS) + attention,
        matmuls * seconds(*_IN_BLOCKS, format=F32) + _ATTENTION_BACKWARDS * attention,
        seconds(Role.HEAD) + matmuls * seconds(Role.HEAD, format=F32),
    )
