"""The configs of the Qwen families that have recurrent layers."""

from outsize.checkpoint.gguf.keys import Keys, Values, partly_rotated

DELTA_NET = {
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_num_value_heads": "ssm.time_step_rank",
    "linear_key_head_dim": "ssm.state_size",
}
KEY_HEADS = "ssm.group_count"
QWEN4 = {
    "hc_count": "hyper_connection.count",
    "hc_lowrank": "hyper_connection.low_rank",
    "indexer_n_heads": "attention.indexer.head_count",
    "indexer_head_dim": "attention.indexer.key_length",
    "indexer_budget": "attention.indexer.top_k",
}
NGRAMS = {
    "ngram_size": "ple.ngram_size",
    "heads_per_ngram": "ple.heads_per_ngram",
    "ple_conv_kernel_size": "ple.conv_kernel",
    "ple_eos_token_id": "ple.eos_token_id",
    "ple_layer_multipliers": "ple.layer_multipliers",
    "ple_head_vocab_sizes": "ple.head_vocab_sizes",
}


def qwen3_5(keys: Keys) -> Values:
    """Value heads are in another order, which quantised rows cannot be put back from. So each gets
    a copy of its key head."""
    config, tensors = partly_rotated(keys) | keys.named(DELTA_NET), keys.header.tensors
    heads = config["linear_num_value_heads"]
    kinds = ["linear" if f"blk.{n}.ssm_a" in tensors else "full" for n in range(keys.layers)]
    return config | {
        "layer_types": [f"{kind}_attention" for kind in kinds],
        "linear_num_key_heads": heads,
        "linear_value_head_dim": keys["ssm.inner_size"] // heads,
        "num_experts": keys.get("expert_count"),
        "shared_expert_intermediate_size": keys.get("expert_shared_feed_forward_length"),
    }


def qwen3_next(keys: Keys) -> Values:
    """Its heads are in their own order. Only early files keep the projections fused."""
    return qwen3_5(keys) | {
        "linear_num_key_heads": keys[KEY_HEADS],
        "linear_split_qkvz": not keys.has("ssm_in.weight"),
        "mlp_only_layers": [n for n, dense in enumerate(keys.each_has("ffn_up.weight")) if dense],
        "norm_topk_prob": True,
    }


def qwen4_exp(keys: Keys) -> Values:
    config = qwen3_5(keys)
    indexed = [kind == "full_attention" for kind in config["layer_types"]]
    return (
        config
        | _ngrams(keys)
        | keys.named(QWEN4)
        | {
            "output_gate_type": "sigmoid",
            "indexer_kv_heads": 1,
            "indexer_compress_ratio": keys.same("attention.compress_ratios", indexed),
        }
    )


def _ngrams(keys: Keys) -> Values:
    if not (layers := keys.get("ple.layers")):
        return {}
    if len(layers) > 1:
        raise ValueError("it has one table of n-grams for several layers")
    rows, columns = keys.header.tensors["per_layer_token_embd.weight"].shape
    return keys.named(NGRAMS) | {
        "ple_layer_ids": [layers[0] + 1],
        "ple_embed_dim": columns * len(keys["ple.head_vocab_sizes"]),
        "ple_table_rows": rows,
        "split_ngram_parts": 1,
    }
