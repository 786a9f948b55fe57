"""What GGUF calls each weight."""

import re
from collections.abc import Container
from functools import lru_cache

_WHOLE_MODEL = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
}
_EXPERT_KINDS = {"w1": "gate", "w3": "up", "w2": "down"}
_IN_A_BLOCK = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm ffn_norm",  # The first that is there.
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in ("q", "k", "v", "qkv", "q_a", "q_b")},
    **{f"self_attn.{x}_norm": f"attn_{x}_norm" for x in "qk"},
    **{f"self_attn.{x}_a_layernorm": f"attn_{x}_a_norm" for x in ("q", "kv")},
    "self_attn.o_proj": "attn_output",
    "self_attn.sinks": "attn_sinks.weight",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_b_proj.keys": "attn_k_b.weight",
    "self_attn.kv_b_proj.values": "attn_v_b.weight",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
    **{
        f"mlp.shared_expert{s}.{x}_proj": f"ffn_{x}_shexp"
        for x in ("gate", "up", "down")
        for s in ("", "s")
    },
    **dict.fromkeys(["mlp.gate", "mlp.router", "mlp.router.layer"], "ffn_gate_inp"),
    "mlp.gate_up_proj": "ffn_up",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{x: f"nextn.{x}" for x in ("enorm", "hnorm", "eh_proj")},
    "shared_head.norm": "nextn.shared_head_norm",
}
_NAME = re.compile(r"(?:model\.layers\.(\d+)\.)?(.*?)(\.weight|\.bias)?")


def locate(name: str, present: Container[str]) -> tuple[str, int | None]:
    """The tensor that holds a weight, and for an expert's, which of its matrices that is."""
    block, _, rest = name.partition(".experts.")
    if rest:
        number, _, matrix = rest.partition(".")
        own, fused, half = _stacks(block, matrix)
        return (fused, 2 * int(number) + half) if fused in present else (own, int(number))
    layer, module, suffix = _parsed(name)
    if not layer:
        return _WHOLE_MODEL[module] + suffix, None
    names = [f"blk.{layer}.{each}{suffix}" for each in _IN_A_BLOCK[module].split()]
    return next((each for each in names if each in present), names[-1]), None


@lru_cache(64)
def _stacks(block: str, matrix: str) -> tuple[str, str, int]:
    """The tensor for that matrix of a block's experts, and the fused one with its half of that."""
    module, _, suffix = matrix.partition(".")
    layer, kind = _parsed(block)[0], _EXPERT_KINDS.get(module, module.removesuffix("_proj"))
    fused = "" if kind == "down" else f"blk.{layer}.ffn_gate_up_exps.{suffix}"
    return f"blk.{layer}.ffn_{kind}_exps.{suffix}", fused, int(kind == "up")


def _parsed(name: str) -> tuple[str, ...]:
    match = _NAME.fullmatch(name.replace("block_sparse_moe", "mlp"))
    assert match
    return match.groups("")
