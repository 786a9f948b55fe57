"""The operations that models are written in."""

from abc import ABC, abstractmethod
from typing import Any

from outsize.ops import (
    attention_residual,
    elementwise,
    embedding,
    experts,
    lookup,
    matmul,
    paged_attention,
    pair_rotation,
    pooling,
    recurrence,
    rowwise,
    runs,
    sparse,
)
from outsize.ops.operation import Operation


class Ops(ABC):
    """Every operation, as a method. A subclass is one way to run them all: at once, on an autograd
    tape, over ranks, or only to trace them."""

    @abstractmethod
    def dispatch(self, op: Operation[..., Any], *arguments: Any) -> Any:
        """Runs a call, by the operation's declaration."""

    embed = embedding.embed.method
    look_up = lookup.look_up.method
    linear = matmul.linear.method
    gated_linear = matmul.gated_linear.method
    add_linear = matmul.add_linear.method
    each_head = matmul.each_head.method
    per_head = matmul.per_head.method

    add = elementwise.add.method
    add_residual = elementwise.add_residual.method
    scale = elementwise.scale.method
    multiply = elementwise.multiply.method
    divide = elementwise.divide.method
    maximum = elementwise.maximum.method
    minimum = elementwise.minimum.method
    swiglu = elementwise.swiglu
    sigmoid_gate = elementwise.sigmoid_gate.method
    sigmoid = elementwise.sigmoid.method
    silu = elementwise.silu.method
    softplus = elementwise.softplus.method
    exp = elementwise.exp.method
    gelu = elementwise.gelu.method
    gelu_erf = elementwise.gelu_erf.method
    squared_relu = elementwise.squared_relu.method
    signed_sqrt = elementwise.signed_sqrt.method
    softcap = elementwise.softcap.method
    clip_factor = elementwise.clip_factor.method
    offset = elementwise.offset.method
    tanh = elementwise.tanh

    split = rowwise.split.method
    join = rowwise.join.method
    columns = rowwise.columns.method
    pad_columns = rowwise.pad_columns.method
    replace_columns = rowwise.replace_columns.method
    detach = rowwise.detach.method
    rms_norm = rowwise.rms_norm.method
    normalise = rowwise.normalise.method
    layer_norm = rowwise.layer_norm.method
    rope = rowwise.rope.method
    partial_rope = rowwise.partial_rope.method
    log_softmax = rowwise.log_softmax.method
    softmax = rowwise.softmax.method

    repeat = runs.repeat.method
    sum_runs = runs.sum_runs.method
    mix_runs = runs.mix_runs.method
    clip_norm = runs.clip_norm.method
    attention_residual = attention_residual.attention_residual.method
    sinkhorn = runs.sinkhorn.method

    rotary_attention = paged_attention.rotary_attention.method
    attention = paged_attention.attention.method
    attention_and_softmax = paged_attention.attention_and_softmax.method
    encoder_attention = paged_attention.encoder_attention.method
    convolve = recurrence.convolve.method
    recur = recurrence.recur.method

    rope_pairs = pair_rotation.rope_pairs.method
    pool = pooling.pool.method
    choose = sparse.choose.method
    sparse_attention = sparse.sparse_attention.method
    sparse_attention_and_softmax = sparse.sparse_attention_and_softmax.method

    moe = experts.moe.method
    add_moe = experts.add_moe.method
    route = experts.route.method
    permute = experts.permute.method
    grouped_linear = experts.grouped_linear.method
    combine = experts.combine.method
