"""Recurrent layers as wide as real ones, whose states are used where they lie in their pages."""

import pytest
import torch
from support import tiny
from support.bench import ISAS
from support.driving import greedy, ids, prompt_logprobs
from support.marks import thorough

from outsize import LLM

TOKENS = torch.randint(tiny.VOCAB_SIZE, [45], generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("qwen3_5_text", {"linear_key_head_dim": 128, "linear_value_head_dim": 128}),
        ("qwen3_5_text", {"linear_key_head_dim": 24, "linear_value_head_dim": 96}),
        ("kimi_linear", {"linear_head_dim": 128}),
        ("nemotron_h", {"ssm_state_size": 256, "mamba_head_dim": 64}),
        thorough("nemotron_h", {"ssm_state_size": 128, "mamba_head_dim": 80}),
    ],
)
def test_prefill_follows_transformers_and_decoding_gives_its_bits(family, sizes, save, monkeypatch):
    kinds = {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2}
    folder, replies = save(model := tiny.random_model(family, **sizes, **kinds)), set()
    with torch.no_grad():
        expected = model(TOKENS[None]).logits[0, :-1].log_softmax(-1)
    for isa in ISAS:
        monkeypatch.setenv("OUTSIZE_ISA", isa)
        with LLM(folder, kv_cache="f32") as llm:
            (reply,) = llm.generate(ids(TOKENS.tolist()), greedy(20, logprobs=0))[0].outputs
            found = prompt_logprobs(llm, [*TOKENS.tolist(), *reply.token_ids], tiny.VOCAB_SIZE)
        torch.testing.assert_close(found[: len(expected)], expected, rtol=0, atol=1e-3)
        decoded = [row[t].logprob for row, t in zip(reply.logprobs, reply.token_ids, strict=True)]
        assert decoded == found[len(expected) :].max(1).values.tolist()
        replies.add(tuple(decoded))
    assert len(replies) == 1
