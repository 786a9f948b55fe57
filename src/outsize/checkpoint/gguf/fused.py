"""Takes apart the tensors that llama.cpp's converter joins. No byte is read or moved."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from outsize.checkpoint.safetensors_file import StoredTensor


def split_fused(
    tensors: Mapping[str, StoredTensor], config: Mapping[str, Any]
) -> dict[str, StoredTensor]:
    """The tensors under their usual names. Raises ValueError for one that cannot be cut so.

    `ffn_gate_up_exps` keeps its name, and becomes a stack of twice as many matrices.
    """
    heads = config.get("linear_num_value_heads", 0)
    kv_rows = config["num_key_value_heads"] * config["head_dim"]
    # The first piece has the rows that the others leave.
    pieces = {
        "attn_qkv_gate": (
            "attn_qkv",
            {"attn_gate": heads * config.get("linear_value_head_dim", 0)},
        ),
        "ssm_beta_alpha": ("ssm_beta", {"ssm_alpha": heads}),
        "attn_qkv": ("attn_q", {"attn_k": kv_rows, "attn_v": kv_rows}),
    }
    found = {}
    for name, tensor in tensors.items():
        block, _, kind = name.rpartition(".")[0].rpartition(".")
        # Phi-3 and recurrent layers multiply by theirs whole.
        whole = config["model_type"] == "phi3" or f"{block}.ssm_a" in tensors
        if kind == "attn_qkv" and whole:
            found[name] = tensor
        elif name.endswith("scale"):  # It is for all the pieces.
            first, others = pieces.get(kind, (kind, {}))
            found |= {name.replace(kind, own): tensor for own in (first, *others)}
        elif kind in pieces:
            for own, piece in _cut(tensor, *pieces[kind]):
                found[name.replace(kind, own)] = piece
        else:
            found[name] = _halved(tensor) if kind == "ffn_gate_up_exps" else tensor
    return found


def _cut(
    tensor: StoredTensor, first: str, others: Mapping[str, int]
) -> Iterator[tuple[str, StoredTensor]]:
    rows, *columns = tensor.shape
    counts, start = {first: rows - sum(others.values()), **others}, tensor.start
    if min(counts.values()) <= 0 or (tensor.format.scales and not columns):
        raise ValueError(f"{tensor.name} does not suit the file's own keys")
    for name, count in counts.items():
        size = tensor.size // rows * count
        yield name, replace(tensor, shape=(count, *columns), start=start, size=size)
        start += size


def _halved(tensor: StoredTensor) -> StoredTensor:
    if len(tensor.shape) < 2 or tensor.shape[1] % 2:
        raise ValueError(f"{tensor.name} has no halves")
    experts, rows, *columns = tensor.shape
    return replace(tensor, shape=(2 * experts, rows // 2, *columns))
