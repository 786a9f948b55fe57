"""A MoE layer in the form that the expert cache and the CPU's kernels take."""

from outsize._native import ExpertLayer
from outsize.memory.store import Store
from outsize.ops.layers import MoE


def expert_layer(store: Store, layer: MoE, cached: bool = True) -> ExpertLayer:
    """It is made once, so that no step's Python goes through the experts. The store has the biases
    of the experts that are its cache's, or of them all if they are not `cached`."""
    cache = store.experts
    assert cache
    if known := cache.layers.get((layer, cached)):
        return known
    numbers = [cache.numbers.get(gate.weight, -1) for gate in layer.gates]
    biases = [
        store.vector(bias) if (bias := kind[expert].bias) and (number >= 0 or not cached) else 0
        for expert, number in enumerate(numbers if layer.gates[0].bias else ())
        for kind in layer.kinds
    ]
    cache.layers[layer, cached] = made = layer.native(numbers, biases)
    return made
