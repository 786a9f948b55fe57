"""The families whose checkpoints do not use the names of their modules."""

import re
from collections.abc import Mapping

from outsize.checkpoint.naming import Naming, Pair, Stacks
from outsize.memory.stack import Stack
from outsize.memory.weight import Weight

_EXPERT_MATRIX = re.compile(r"(.*\.experts)\.\d+\.(gate|up|down)_proj\.weight")
_MESSAGE_QUERIES = "model.message_input.query"


def naming_of(config: Mapping[str, object]) -> Naming:
    """`config` is that of the language model."""
    return _NAMINGS.get(str(config.get("model_type")), PLAIN)


def _numbered(module: str) -> list[Pair]:
    """An MLP's matrices, as Llama's first release numbered them."""
    kinds = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
    return [(f"{module}.{old}", f"{module}.{new}") for old, new in kinds.items()]


def _stack_experts(stacks: Stacks) -> dict[str, Stack]:
    """Each layer's experts in two tensors, as the modules hold them."""
    others, layers = dict[str, Stack](), dict[str, dict[str, list[Weight]]]()
    for name, stack in stacks.items():
        if found := _EXPERT_MATRIX.fullmatch(name):
            layers.setdefault(found[1], {}).setdefault(found[2], []).extend(stack.parts)
        else:
            others[name] = stack
    for name, kinds in layers.items():
        inputs = [x for pair in zip(kinds["gate"], kinds["up"], strict=True) for x in pair]
        count, rows = len(kinds["down"]), inputs[0].shape[0]
        others[f"{name}.gate_up_proj"] = Stack.of(count, inputs, (rows, rows))
        others[f"{name}.down_proj"] = Stack.of(count, kinds["down"])
    return others


def _regroup_inkling(stacks: Stacks) -> Stacks:
    """The rows of an expert's gate take turns with those of its other input, the head is padded to
    the embedding's size, and the messages' queries are in two tensors."""
    held = _stack_experts(stacks)
    for name in [name for name in held if name.endswith(".experts.gate_up_proj")]:
        held[name.replace("gate_up_proj", "w13_weight")] = held.pop(name)._replace(runs=(1, 1))
    if head := held.pop("lm_head.weight", None):
        held["model.unembed.weight"] = head._replace(shape=held["model.embed_tokens.weight"].shape)
    if queries := held.pop(_MESSAGE_QUERIES, None):
        layers, kinds, width = queries.shape
        for name, places in ("queries", (0, 3)), ("kv_queries", (1, 2)):
            parts = [x for place, x in enumerate(queries.parts) if place % kinds in places]
            held[f"model.middle_cycle_cross_pass_{name}"] = Stack((2 * layers, width), parts)
    return held


PLAIN = Naming()
_HYPER_CONNECTIONS = [
    (f"hc_{half}_{kind}", f"{half}_hc.{kind}")
    for half in ("attn", "ffn")
    for kind in ("fn", "base", "scale")
]
_FORGET_GATE = [
    (f"self_attn.{x}", f"self_attn.forget_gate.{x}")
    for x in ("f_a_proj", "f_b_proj", "dt_bias", "A_log")
]
_CONVOLUTIONS = {"self_attn.conv1d": [f"self_attn.{x}_conv1d" for x in "qkv"]}
_DEEPSEEK_V4 = [
    *_HYPER_CONNECTIONS,
    *((f"hc_head_{kind}", f"hc_head.hc_{kind}") for kind in ("fn", "base", "scale")),
    *((f"^{word}", f"^model.{word}") for word in ("layers", "norm", "hc_head")),
    ("^embed", "^model.embed_tokens"),
    ("^head", "^lm_head"),
    ("attn_norm", "input_layernorm"),
    ("ffn_norm", "post_attention_layernorm"),
    ("compressor.norm", "compressor.kv_norm"),
    ("compressor.wgate", "compressor.gate_proj"),
    ("indexer.compressor", "compressor.indexer"),
    ("indexer.wq_b", "compressor.indexer.q_b_proj"),
    ("indexer.weights_proj", "compressor.indexer.scorer.weights_proj"),
    ("attn", "self_attn"),
    ("self_attn.wq_b", "self_attn.q_b_proj"),
    ("attn_sink", "sinks"),
    ("ape", "position_bias"),
    ("wq_a", "q_a_proj"),
    ("q_norm", "q_a_norm"),
    ("wkv", "kv_proj"),
    ("wo_a", "o_a_proj"),
    ("wo_b", "o_b_proj"),
    ("ffn", "mlp"),
    ("gate.bias", "gate.e_score_correction_bias"),
    *_numbered("experts.#"),
    *_numbered("shared_experts"),
]
_INKLING = [
    ("^model.llm", "^model"),
    ("^model.embed", "^model.embed_tokens"),
    ("^model.embed_norm", "^model.embed_tokens.embed_norm"),
    ("attn_res.attn_queries.#", "layers.#+1.attention_input.query"),
    ("attn_res.mlp_queries.#", "layers.#.mlp_input.query"),
    ("attn_res.output_query", "final_input.query"),
    ("controllers.attn", "q_message_gate"),
    *((f"controllers.{x}", f"{x}_message_gate") for x in ("k", "v", "mlp")),
    *(
        (f"{x}_message_gate.{old}_weight", f"{x}_message_gate.{new}_proj.weight")
        for x in ("q", "k", "v", "mlp")
        for old, new in (("down", "down"), ("gain", "message_gate"), ("forget", "forget_gate"))
    ),
    ("attn", "self_attn"),
    ("wq_du", "q_proj.linear"),
    ("wk_dv", "k_proj.linear"),
    ("wv_dv", "v_proj.linear"),
    ("wo_ud", "o_proj.linear"),
    ("gate_attn", "o_proj.gate_proj"),
    ("attn_sink_proj", "sink_proj"),
    ("q_l2_clip", "q_proj.norm"),
    ("rel_logits_proj", "relative_position_bias"),
    ("wr_du", "relative_position_bias.linear"),
    ("rel_l2_clip", "relative_position_bias.norm"),
    *((f"{x}_sconv", f"{x}_proj.sconv") for x in "kv"),
    ("attn_sconv", "post_attention_convolution"),
    ("mlp_sconv", "post_mlp_convolution"),
    *(
        (f"{module}.{old}", f"{module}.{new}")
        for module in ("sconv", "post_attention_convolution", "post_mlp_convolution")
        for old, new in (
            ("weight", "conv1d.weight"),
            ("static_w", "static_weight"),
            ("weight_proj$", "weight_proj.weight"),
        )
    ),
    ("attn_norm", "input_layernorm"),
    ("mlp_norm", "post_attention_layernorm"),
    *((f"{x}_input_norm", f"{x}_input_layernorm") for x in "qkv"),
    ("gate.bias", "gate.e_score_correction_bias"),
    ("experts.w2_weight", "experts.down_proj"),
]
_KIMI_LINEAR = [
    *_FORGET_GATE,
    *((f"block_sparse_moe.{x}", f"mlp.{x}") for x in ("gate", "experts", "shared_experts")),
    *_numbered("experts.#"),
]
_ENCODER = Naming(
    also_read=[
        *((f"^{x}.{y}", f"^{y}") for x in ("bert", "roberta") for y in ("embeddings", "encoder")),
        ("^bert.pooler", "^pooler"),
        ("LayerNorm.gamma", "LayerNorm.weight"),
        ("LayerNorm.beta", "LayerNorm.bias"),
    ]
)
_NAMINGS = {
    **dict.fromkeys(["bert", "roberta", "xlm-roberta"], _ENCODER),
    "deepseek_v3": Naming(also_read=[("^model.blocks", "^model.layers")]),  # Within Kimi K2.5.
    "deepseek_v4": Naming(_DEEPSEEK_V4, [("self_attn.norm", "self_attn.kv_norm")]),
    "gemma4_text": Naming(regroup=_stack_experts),
    "glm5_next_text": Naming([*_FORGET_GATE, *_HYPER_CONNECTIONS], joined=_CONVOLUTIONS),
    "gpt_oss": Naming(interleaves_experts=True),
    "inkling2_loop_text": Naming(_INKLING, regroup=_regroup_inkling),
    "kimi_linear": Naming(_KIMI_LINEAR, [("block_sparse_moe", "mlp")], _CONVOLUTIONS),
    "minimax_m2": Naming([("block_sparse_moe", "mlp"), *_numbered("experts.#")]),
    "nemotron_h": Naming([("^backbone", "^model")]),
}
