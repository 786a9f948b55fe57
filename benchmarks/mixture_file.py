"""A GGUF file with the shapes of Qwen3.5-35B-A3B and the types of Q4_K_M, but random weights.

Its routing is close to uniform, which is the worst case for an expert cache.
"""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from huggingface_hub import hf_hub_download

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
WIDTH, VOCABULARY = 2048, 248_320
EXPERTS, CHOSEN, EXPERT_WIDTH = 256, 8, 512
HEADS, KV_HEADS, HEAD_SIZE = 16, 2, 256  # Of every fourth layer. The others are recurrent.
KEY_HEADS, VALUE_HEADS, STATE_SIZE, TAPS = 16, 32, 128, 4
_DISTINCT_BLOCKS = 1 << 16


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    kind: Kind = Kind.Q4_K
    mean: float = 0
    spread: float = 0.02

    @property
    def size(self) -> int:
        width, size = gguf.GGML_QUANT_SIZES[self.kind]
        return math.prod(self.shape) // width * size


def token_bytes(layers: int) -> float:
    """The weights that decoding one token reads."""
    _, *used = _tensors(layers)
    return sum(each.size * (CHOSEN / EXPERTS if len(each.shape) == 3 else 1) for each in used)


def write(path: Path, layers: int, tokenizer: Path | None = None) -> Path:
    """Unless it is there. With the folder of a `tokenizer`, nothing is downloaded."""
    if path.exists():
        return path
    writer = gguf.GGUFWriter(draft := path.with_suffix(".partial"), "qwen35moe")
    _add_shape(writer, layers)
    _add_tokenizer(writer, tokenizer or _downloaded_tokenizer())
    for each in _tensors(layers):
        writer.add_tensor_info(each.name, each.shape, np.dtype("f4"), each.size, each.kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    random = np.random.default_rng(0)
    for each in _tensors(layers):
        writer.write_tensor_data(_values(each, random))
    writer.close()
    return draft.replace(path)


def _tensors(layers: int) -> Iterator[Tensor]:
    yield Tensor("token_embd.weight", (VOCABULARY, WIDTH), spread=1)
    for layer in range(layers):
        mixer = _attention() if layer % 4 == 3 else _recurrence()
        for each in *mixer, *_experts(down=Kind.Q6_K if layer % 2 else Kind.Q4_K):
            yield each._replace(name=f"blk.{layer}.{each.name}")
    yield _constant("output_norm.weight", WIDTH)
    yield Tensor("output.weight", (VOCABULARY, WIDTH), Kind.Q6_K)


def _constant(name: str, size: int, value: float = 1) -> Tensor:
    return Tensor(name, (size,), Kind.F32, value, 0)


def _attention() -> Iterator[Tensor]:
    yield _constant("attn_norm.weight", WIDTH)
    yield Tensor("attn_q.weight", (2 * HEADS * HEAD_SIZE, WIDTH))  # With the gates.
    yield Tensor("attn_k.weight", (KV_HEADS * HEAD_SIZE, WIDTH))
    yield Tensor("attn_v.weight", (KV_HEADS * HEAD_SIZE, WIDTH), Kind.Q6_K)
    yield from (_constant(f"attn_{x}_norm.weight", HEAD_SIZE) for x in "qk")
    yield Tensor("attn_output.weight", (WIDTH, HEADS * HEAD_SIZE), spread=0.005)


def _recurrence() -> Iterator[Tensor]:
    values, convolved = VALUE_HEADS * STATE_SIZE, (2 * KEY_HEADS + VALUE_HEADS) * STATE_SIZE
    yield _constant("attn_norm.weight", WIDTH)
    yield Tensor("attn_qkv.weight", (convolved, WIDTH), Kind.Q6_K)
    yield Tensor("attn_gate.weight", (values, WIDTH))
    yield from (Tensor(f"ssm_{x}.weight", (VALUE_HEADS, WIDTH)) for x in ("alpha", "beta"))
    yield Tensor("ssm_conv1d.weight", (convolved, TAPS), Kind.F32, spread=0.5)
    yield _constant("ssm_dt.bias", VALUE_HEADS, 0)
    yield _constant("ssm_a", VALUE_HEADS, -0.5)
    yield _constant("ssm_norm.weight", STATE_SIZE)
    yield Tensor("ssm_out.weight", (WIDTH, values), spread=0.005)


def _experts(down: Kind) -> Iterator[Tensor]:
    yield _constant("post_attention_norm.weight", WIDTH)
    yield Tensor("ffn_gate_inp.weight", (EXPERTS, WIDTH), Kind.F32)
    yield _constant("ffn_gate_inp_shexp.weight", WIDTH, 0)
    for suffix, stack in ("exps", (EXPERTS,)), ("shexp", ()):
        for name in "gate", "up":
            yield Tensor(f"ffn_{name}_{suffix}.weight", (*stack, EXPERT_WIDTH, WIDTH))
        yield Tensor(f"ffn_down_{suffix}.weight", (*stack, WIDTH, EXPERT_WIDTH), down)


def _values(tensor: Tensor, random: np.random.Generator) -> np.ndarray:
    """Blocks are drawn from a smaller set, each with its values centred on zero."""
    if tensor.kind is Kind.F32:
        return random.normal(tensor.mean, tensor.spread, tensor.shape).astype(np.float32)
    size = gguf.GGML_QUANT_SIZES[tensor.kind][1]
    blocks = random.integers(256, size=(_DISTINCT_BLOCKS, size), dtype=np.uint8)
    if tensor.kind is Kind.Q4_K:  # Each minimum equals its scale.
        blocks[:, 8:12], blocks[:, 12:16] = blocks[:, 4:8], blocks[:, 12:16] % 16 * 17
        fields, factors = blocks[:, :4], np.array([1, 7.5])
    else:
        fields, factors = blocks[:, -2:], np.ones(1)
    fields[:] = factors.astype(np.float16).view(np.uint8)
    factors *= tensor.spread / gguf.dequantize(blocks[:256], tensor.kind).std()
    fields[:] = factors.astype(np.float16).view(np.uint8)
    return blocks.take(random.integers(len(blocks), size=tensor.size // size), 0)


def _add_shape(writer: gguf.GGUFWriter, layers: int) -> None:
    writer.add_block_count(layers)
    writer.add_context_length(32768)
    writer.add_embedding_length(WIDTH)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_full_attention_interval(4)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_key_length(HEAD_SIZE)
    writer.add_value_length(HEAD_SIZE)
    writer.add_rope_dimension_count(HEAD_SIZE // 4)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_rope_freq_base(1e7)
    writer.add_expert_count(EXPERTS)
    writer.add_expert_used_count(CHOSEN)
    writer.add_expert_feed_forward_length(EXPERT_WIDTH)
    writer.add_expert_shared_feed_forward_length(EXPERT_WIDTH)
    writer.add_ssm_conv_kernel(TAPS)
    writer.add_ssm_state_size(STATE_SIZE)
    writer.add_ssm_group_count(KEY_HEADS)
    writer.add_ssm_time_step_rank(VALUE_HEADS)
    writer.add_ssm_inner_size(VALUE_HEADS * STATE_SIZE)


def _downloaded_tokenizer() -> Path:
    for name in "tokenizer_config.json", "config.json", "tokenizer.json":
        path = Path(hf_hub_download(TOKENIZER, name))
    return path.parent


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path) -> None:
    """A small one, padded to the real vocabulary's size."""
    described = json.loads((folder / "tokenizer.json").read_text())
    texts = {number: text for text, number in described["model"]["vocab"].items()}
    kinds = np.full(VOCABULARY, gguf.TokenType.NORMAL)
    kinds[[each["id"] for each in described["added_tokens"]]] = gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([texts.get(number, f"unused{number}") for number in range(VOCABULARY)])
    writer.add_token_types(kinds.tolist())
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)
