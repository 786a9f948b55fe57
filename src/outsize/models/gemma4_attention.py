"""Gemma 4's attention, whose last layers may use an earlier layer's keys and values.

Those ride in the rows that pass between blocks, and each layer that uses them writes them to the
cache again. So gradients flow back to their source, and a pipeline's stage keeps its own copy.
"""

from torch import Tensor

from outsize.memory.kv import KVCache
from outsize.models.model import Weights
from outsize.models.variant import Dimensions
from outsize.ops.batch import Batch
from outsize.ops.interface import Ops
from outsize.ops.layers import HeadRotation, Heads


class Gemma4Attention:
    """Attention with normalised values and unscaled scores. With a `source` it has only queries."""

    def __init__(
        self,
        weights: Weights,
        layer: int,
        size: Dimensions,
        window: int | None,
        source: "Gemma4Attention | None",
    ) -> None:
        name, config, dim = f"model.layers.{layer}.self_attn", size.config, size.head_dim
        bias, self.epsilon = config.flag("attention_bias"), config.number("rms_norm_eps")
        own = "q" if source else "qk" if config.flag("attention_k_eq_v") and not window else "qkv"
        heads = {"q": size.heads, "k": size.kv_heads, "v": size.kv_heads}
        self.inputs = [
            weights.linear(f"{name}.{x}_proj", heads[x] * dim, size.hidden, bias) for x in own
        ]
        norms = [size.norm(weights, f"{name}.{x}_norm", dim) for x in own[:2]]
        self.output = weights.linear(f"{name}.o_proj", size.hidden, size.heads * dim, bias)
        self.turn, self.source = HeadRotation(norms, size.rotary(layer)), source
        cache = source.caches[0] if source else KVCache(size.kv_heads, dim, window)
        self.caches: list[KVCache] = [cache]
        self.heads = Heads(cache, 1.0, causal=not window)
        self.width = size.kv_heads * dim  # Of its keys, and of its values.
        self.column = 0  # Where the rows carry those two, if later layers use them.

    def attend(self, ops: Ops, x: Tensor, rows: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Also gives the `rows`, which are not to be used again."""
        q, *own = ops.linear(x, *self.inputs)
        if source := self.source:
            k, v = (ops.columns(rows, source.column + n * self.width, self.width) for n in (0, 1))
        else:
            k, v = own[0], ops.normalise(own[-1], self.heads.cache.head_dim, self.epsilon)
            if not self.column:
                return ops.rotary_attention(q, k, v, self.turn, self.heads, batch), rows
            k = ops.rope(ops.rms_norm(k, self.turn.norms[1]), self.turn.rotary, batch)
            rows = ops.replace_columns(rows, self.column, ops.join(k, v, 1))
        q = ops.rope(ops.rms_norm(q, self.turn.norms[0]), self.turn.rotary, batch)
        return ops.attention(q, k, v, self.heads, batch), rows
