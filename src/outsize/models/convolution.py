"""Short causal convolutions, as checkpoints hold them."""

from outsize._native import MAX_TAPS
from outsize.kernels.types import ConvolutionShape
from outsize.memory.stack import Stack
from outsize.memory.weight import Role, Weight
from outsize.models.config import invalid
from outsize.models.model import Weights
from outsize.ops.layers import Convolution

MAX_REACH = 32  # A GPU keeps as many inputs in registers.


def build_convolution(
    weights: Weights,
    name: str,
    columns: int,
    width: int,
    bias: bool = False,
    silu: bool = False,
    dilation: int = 1,
) -> Convolution:
    """A depthwise `nn.Conv1d`."""
    shape = ConvolutionShape(columns, width, dilation, silu=silu)
    taps = _taps(weights, f"{name}.weight", shape, (columns, 1, width))
    shift = weights.declare(f"{name}.bias", Role.VECTOR, columns) if bias else None
    return Convolution(shape, taps, shift)


def build_dynamic_convolution(
    weights: Weights, name: str, columns: int, width: int, heads: int
) -> Convolution:
    """One to which each token adds taps for each head. `name` is the tensor of the fixed taps."""
    assert columns % heads == 0
    shape = ConvolutionShape(columns, width, heads=heads)
    return Convolution(shape, _taps(weights, name, shape, (width, columns)))


def _taps(weights: Weights, name: str, shape: ConvolutionShape, stored: tuple[int, ...]) -> Weight:
    if shape.width > MAX_TAPS or shape.reach > MAX_REACH:
        raise invalid(
            f"{name} has {shape.width} taps that reach back {shape.reach} positions, and the "
            f"limits are {MAX_TAPS} and {MAX_REACH}"
        )
    taps = weights.declare(name, Role.VECTOR, shape.columns * shape.width)
    weights.stacks[name] = Stack(stored, [taps])
    return taps
