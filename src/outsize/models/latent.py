"""Multi-head latent attention (DeepSeek-AI, 2024), always in its absorbed form.

No head's keys or values are ever made. Queries are carried into the latent space, all heads attend
to the one cached latent of each position, and the results are carried back.
"""

import math

from torch import Tensor

from outsize._native import MAX_HEAD_DIM, PANEL_ROWS
from outsize.memory.kv import KVCache
from outsize.memory.stack import Stack
from outsize.memory.weight import Role
from outsize.models.config import Config, invalid
from outsize.models.model import Weights
from outsize.models.rope import build_rotary, score_amplitude
from outsize.ops.batch import Batch
from outsize.ops.interface import Ops
from outsize.ops.layers import Heads, Norm, PerHead

INNER_EPSILON = 1e-6  # DeepSeek's inner norms do not take the config's.


class LatentAttention:
    """DeepSeek's attention layer. Unless it `rotates`, the part of the keys that all heads share
    knows nothing of positions, and may have no columns."""

    def __init__(
        self,
        config: Config,
        weights: Weights,
        name: str,
        rotates: bool = True,
        epsilon: float = INNER_EPSILON,
    ) -> None:
        hidden, bias = config.count("hidden_size"), config.flag("attention_bias")
        self.heads = heads = config.count("num_attention_heads")
        self.plain, shared = config.count("qk_nope_head_dim"), "qk_rope_head_dim"
        self.turned = config.count(shared) if rotates or config.get(shared) else 0
        self.rank, values = config.count("kv_lora_rank"), config.count("v_head_dim")
        if self.plain % PANEL_ROWS or values % PANEL_ROWS:
            raise invalid(f"qk_nope_head_dim and v_head_dim must be multiples of {PANEL_ROWS}")
        if self.rank + self.turned > MAX_HEAD_DIM or self.turned % 2:
            raise invalid(
                f"qk_rope_head_dim must be even, and with kv_lora_rank at most {MAX_HEAD_DIM}"
            )
        queries = heads * (self.plain + self.turned)
        low = config.get("q_lora_rank") and config.count("q_lora_rank")
        if low:
            self.q = weights.linear(f"{name}.q_a_proj", low, hidden, bias)
        else:
            self.q = weights.linear(f"{name}.q_proj", queries, hidden)
        self.kv = weights.linear(
            f"{name}.kv_a_proj_with_mqa", self.rank + self.turned, hidden, bias
        )
        self.q_norm: Norm | None = None
        if low:
            self.q_norm = weights.norm(f"{name}.q_a_layernorm", low, epsilon)
            self.q_up = weights.linear(f"{name}.q_b_proj", queries, low)
        self._declare_indexer(config, weights, name)
        self.kv_norm = weights.norm(f"{name}.kv_a_layernorm", self.rank, epsilon)
        stored, runs = f"{name}.kv_b_proj", (self.plain, values)
        parts = [
            weights.declare(f"{stored}.{kind}", Role.LATENT, heads * rows, self.rank)
            for kind, rows in zip(("keys", "values"), runs, strict=True)
        ]
        weights.stacks[f"{stored}.weight"] = Stack((heads * sum(runs), self.rank), parts, runs)
        self.to_keys, self.to_values = (PerHead(part, heads) for part in parts)
        self.output = weights.linear(f"{name}.o_proj", hidden, heads * values, bias)
        self.rotary = build_rotary(config, self.turned) if rotates else None
        self.interleaved = config.flag("rope_interleave")
        amplitude = score_amplitude(config) if rotates else 1
        scale = amplitude * amplitude / math.sqrt(self.plain + self.turned)
        self.cache = KVCache(1, self.rank + self.turned, narrower_values=self.rank)
        self.caches, self.absorbed = [self.cache], Heads(self.cache, scale)

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        q, kv = ops.linear(x, self.q, self.kv)
        if self.q_norm:
            (q,) = ops.linear(ops.rms_norm(q, self.q_norm), self.q_up)
        q, k, latent = self._absorb(ops, q, kv, batch)
        return ops.per_head(ops.attention(q, k, latent, self.absorbed, batch), self.to_values)

    def _declare_indexer(self, config: Config, weights: Weights, name: str) -> None:
        """An indexer's weights are used at this point, and so must be declared here."""

    def _absorb(self, ops: Ops, q: Tensor, kv: Tensor, batch: Batch) -> tuple[Tensor, ...]:
        """The queries in the latent space, the keys, and the latents that those begin with."""
        if not self.turned:
            latent = ops.rms_norm(kv, self.kv_norm)
            return ops.per_head(q, self.to_keys, True), latent, latent
        q, q_turned = ops.split(q, self.plain, self.turned)
        latent, k_turned = ops.split(kv, self.rank, self.turned)
        latent, q = ops.rms_norm(latent, self.kv_norm), ops.per_head(q, self.to_keys, True)
        q = ops.join(q, self._turn(ops, q_turned, self.heads, batch), self.heads)
        return q, ops.join(latent, self._turn(ops, k_turned, 1, batch), 1), latent

    def _turn(self, ops: Ops, x: Tensor, heads: int, batch: Batch) -> Tensor:
        if not self.rotary:
            return x
        if self.interleaved:  # Queries and keys are reordered alike, so their products stay.
            evens, odds = ops.split(x, 1, 1)
            x = ops.join(evens, odds, heads)
        return ops.rope(x, self.rotary, batch)
