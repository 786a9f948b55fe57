"""What GGUF calls each weight."""

import re
from collections.abc import Container
from functools import lru_cache

_GATED_STREAMS = {
    "hc_norm": "norm",
    "input_mix_weight_down": "down",
    "input_mix_weight_up": "up",
    "block_inject_weight": "inject",
}
_WHOLE_MODEL = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.embeddings": "token_embd",
    "model.norm_f": "output_norm",
    "model.embed_tokens.embed_norm": "token_embd_norm",
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
    "model.final_input.query": "output_res_query.weight",
    "model.message_input.query": "loop_msg_query.weight",
    **{f"model.hc_head.hc_{x}": f"output_hc_{x}.weight" for x in ("fn", "base", "scale")},
    **{
        f"model.hyper_connection_mixer.{x}": f"output_hc_{own}" for x, own in _GATED_STREAMS.items()
    },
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
    "self_attn.gate_proj": "attn_gate",
    "self_attn.sinks": "attn_sinks.weight",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_b_proj.keys": "attn_k_b.weight",
    "self_attn.kv_b_proj.values": "attn_v_b.weight",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_qkvz": "ssm_in",
    "linear_attn.in_proj_ba": "ssm_ba",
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
    **{f"mlp{x}.e_score_correction_bias": "exp_probs_b.bias" for x in ("", ".gate")},
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{x: f"nextn.{x}" for x in ("enorm", "hnorm", "eh_proj")},
    "shared_head.norm": "nextn.shared_head_norm",
}
_COMPRESSORS = {"self_attn.compressor": "attn", "self_attn.compressor.indexer": "indexer"}
_COMPRESSOR = {
    "kv_proj": "kv",
    "gate_proj": "gate",
    "kv_norm": "norm",
    "position_bias": "ape.weight",
}
_INDEXERS = {
    "self_attn.indexer.wq_b": "indexer.attn_q_b",
    "self_attn.indexer.wk": "indexer.attn_k",
    "self_attn.indexer.weights_proj": "indexer.proj",
    "self_attn.indexer.k_norm": "indexer.k_norm",
    "self_attn.indexer.index_qk_proj": "indexer.q_proj",
    **{f"self_attn.indexer.{x}_layernorm": f"indexer.{x}_norm" for x in "qk"},
    **{
        f"self_attn.indexer.index_kpool_compress_{x}": f"indexer_compressor_{x}.weight"
        for x in ("ape", "gate")
    },
    "self_attn.compressor.indexer.q_b_proj": "indexer.attn_q_b",
    "self_attn.compressor.indexer.scorer.weights_proj": "indexer.proj",
}
_DEEPSEEK_V4 = {
    "self_attn.q_a_norm": "attn_q_a_norm",
    "self_attn.kv_proj": "attn_kv",
    "self_attn.kv_norm": "attn_kv_a_norm",
    **{f"self_attn.o_{x}_proj": f"attn_output_{x}" for x in "ab"},
    **{
        f"{module}.{x}": f"{start}_compressor_{end}"
        for module, start in _COMPRESSORS.items()
        for x, end in _COMPRESSOR.items()
    },
    **{
        f"{half}_hc.{x}": f"hc_{half}_{x}.weight"
        for half in ("attn", "ffn")
        for x in ("fn", "base", "scale")
    },
    "mlp.gate.tid2eid": "ffn_gate_tid2eid.weight",
}
_DELTA_ATTENTION = {
    "self_attn.conv1d": "ssm_conv1d_q",
    **{f"self_attn.forget_gate.f_{x}_proj": f"ssm_f_{x}" for x in "ab"},
    **{f"self_attn.g_{x}_proj": f"ssm_g_{x}" for x in "ab"},
    "self_attn.forget_gate.A_log": "ssm_a",
    "self_attn.forget_gate.dt_bias": "ssm_dt.bias",
    "self_attn.b_proj": "ssm_beta",
    "self_attn.o_norm": "ssm_norm",
}
_NEMOTRON_H = {
    "norm": "attn_norm",
    **{f"mixer.{x}_proj": f"attn_{x}" for x in "qkv"},
    "mixer.o_proj": "attn_output",
    **{f"mixer.{x}_proj": f"ssm_{x}" for x in ("in", "out")},
    **{f"mixer.{x}": f"ssm_{x}" for x in ("conv1d", "norm")},
    "mixer.A_log": "ssm_a",
    "mixer.D": "ssm_d",
    "mixer.dt_bias": "ssm_dt.bias",
    **{f"mixer.{x}_proj": f"ffn_{x}" for x in ("up", "down")},
    **{f"mixer.shared_experts.{x}_proj": f"ffn_{x}_shexp" for x in ("up", "down")},
    "mixer.gate": "ffn_gate_inp",
    "mixer.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mixer.fc1_latent_proj": "ffn_latent_down",
    "mixer.fc2_latent_proj": "ffn_latent_up",
}
_QWEN4 = {
    **{
        f"{module}_hyper_connection.{x}": f"hc_{half}_{own}"
        for module, half in (("attn", "attn"), ("mlp", "ffn"))
        for x, own in _GATED_STREAMS.items()
    },
    **{f"hyper_connection_mixer.{x}": f"nextn.hc_head_{own}" for x, own in _GATED_STREAMS.items()},
    **{f"ple.{x}_proj": f"ple_{x}" for x in ("key", "value")},
    **{f"ple.{x}": f"ple_{x}" for x in ("norm_key", "norm_query", "norm_conv", "conv1d")},
}
_GEMMA4 = {
    **{f"post_feedforward_layernorm_{n}": f"post_ffw_norm_{n}" for n in (1, 2)},
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale.weight",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.gain",  # `split_fused` gives these two their names.
    "router.per_expert_scale": "ffn_down_exps.gain",
}
_INKLING = {
    **{f"self_attn.{x}_proj.linear": f"attn_{x}" for x in "qkv"},
    "self_attn.o_proj.linear": "attn_output",
    "self_attn.o_proj.gate_proj": "attn_gate",
    "self_attn.sink_proj": "attn_sink_proj",
    "self_attn.q_proj.norm.scale": "attn_q_clip.weight",
    "self_attn.relative_position_bias.linear": "attn_rel",
    "self_attn.relative_position_bias.proj": "attn_rel_bias.weight",
    "self_attn.relative_position_bias.norm.scale": "attn_rel_clip.weight",
    **{f"self_attn.{x}_proj.sconv.conv1d": f"attn_{x}_conv" for x in "kv"},
    **{f"self_attn.{x}_proj.sconv.static_weight": f"attn_{x}_conv.weight" for x in "kv"},
    **{f"self_attn.{x}_proj.sconv.weight_proj": f"attn_{x}_conv_proj" for x in "kv"},
    **{f"{x}_input_layernorm": f"attn_{x}_inp_norm" for x in "qkv"},
    "post_attention_convolution.conv1d": "attn_post_conv",
    "post_mlp_convolution.conv1d": "ffn_post_conv",
    "attention_input.query": "attn_res_query.weight",
    "mlp_input.query": "ffn_res_query.weight",
    **{
        f"{x}_message_gate.{matrix}_proj": f"loop_{x.replace('mlp', 'ffn')}_ctrl_{own}"
        for x in ("q", "k", "v", "mlp")
        for matrix, own in (("down", "down"), ("message_gate", "gain"), ("forget_gate", "forget"))
    },
}
_IN_A_BLOCK |= (
    _INDEXERS | _DEEPSEEK_V4 | _DELTA_ATTENTION | _NEMOTRON_H | _QWEN4 | _GEMMA4 | _INKLING
)
# The tensors whose rows carry on from those of another, in one weight.
_FOLLOWING = {
    "ssm_conv1d_q": ("ssm_conv1d_k", "ssm_conv1d_v"),
    "indexer.q_proj": ("indexer.k_proj",),
}
_NGRAM_TABLE = "ple.ple_embedding.ngram_embedding.shard_0"
# A last number is that of a part of a vector, as `split_fused` cuts them.
_NAME = re.compile(r"(?:model\.layers\.(\d+)\.)?(.*?)(\.weight|\.bias|\.\d+)?")


def locate(name: str, present: Container[str]) -> tuple[str, int | None]:
    """The tensor that holds a weight, and for an expert's, which of its matrices that is."""
    block, _, rest = name.partition(".experts.")
    if rest:
        number, _, matrix = rest.partition(".")
        own, fused, half = _stacks(block, matrix)
        return (fused, 2 * int(number) + half) if fused in present else (own, int(number))
    layer, module, suffix = _parsed(name)
    if not layer:
        return _WHOLE_MODEL.get(module, module) + suffix, None
    if module == _NGRAM_TABLE:
        return "per_layer_token_embd.weight", None
    names = [f"blk.{layer}.{each}{suffix}" for each in _IN_A_BLOCK.get(module, module).split()]
    return next((each for each in names if each in present), names[-1]), None


def following(tensor: str) -> list[str]:
    """The tensors that hold the rest of a weight that begins in that one."""
    first = tensor.split(".", 2)[-1].removesuffix(".weight")
    return [tensor.replace(first, other) for other in _FOLLOWING.get(first, ())]


@lru_cache(64)
def _stacks(block: str, matrix: str) -> tuple[str, str, int]:
    """The tensor for that matrix of a block's experts, and the fused one with its half of that."""
    module, _, suffix = matrix.partition(".")
    layer, kind = (
        _parsed(f"{block}.experts")[0],
        _EXPERT_KINDS.get(module, module.removesuffix("_proj")),
    )
    fused = "" if kind == "down" else f"blk.{layer}.ffn_gate_up_exps.{suffix}"
    return f"blk.{layer}.ffn_{kind}_exps.{suffix}", fused, int(kind == "up")


def _parsed(name: str) -> tuple[str, ...]:
    match = _NAME.fullmatch(name.replace("block_sparse_moe", "mlp"))
    assert match
    return match.groups("")
