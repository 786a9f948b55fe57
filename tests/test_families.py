"""Every family and option against `transformers`, on tiny random models."""

import pytest
import torch
from support import tiny
from support.driving import edit_json, greedy, ids, prompt_logprobs, signature
from support.families import VARIANTS
from support.marks import thorough
from transformers import AutoConfig, AutoModelForImageTextToText

from outsize import LLM, OutsizeError
from outsize.models.families import FAMILIES

TOKENS = torch.randint(tiny.VOCAB_SIZE, [300], generator=torch.Generator().manual_seed(0))
TRAINED = {"original_max_position_embeddings": 160, "factor": 4.0}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | TRAINED
YARN = {"rope_type": "yarn"} | TRAINED
SCALINGS = [
    {"rope_type": "default", "rope_theta": 500.0},
    {"rope_type": "linear", "factor": 2.5},
    {"rope_type": "proportional", "partial_rotary_factor": 0.3, "factor": 2.0},
    LLAMA3,
    LLAMA3 | {"low_freq_factor": 2.0, "high_freq_factor": 12.0, "factor": 8.0},
    YARN,
    YARN | {"beta_fast": 4.0, "beta_slow": 0.1},
    YARN | {"truncate": False},
    YARN | {"attention_factor": 0.8},
    YARN | {"mscale": 2.0, "mscale_all_dim": 0.7},
]


def oracle(model, tokens=TOKENS):
    with torch.no_grad():
        return model(tokens[None]).logits[0, :-1].log_softmax(-1)


def ours(folder, **options):
    with LLM(folder, **options) as llm:
        return prompt_logprobs(llm, TOKENS.tolist(), tiny.VOCAB_SIZE)


def assert_matches(model, folder, count=16):
    """At each position, in the prompt's random token and the `count` likeliest."""
    with LLM(folder, kv_cache="f32") as llm:
        (result,) = llm.generate(ids(TOKENS.tolist()), greedy(0, prompt_logprobs=count))
    rows, whole = result.prompt_logprobs[1:], oracle(model).tolist()
    assert all(len(row) >= count for row in rows)
    found = [entry.logprob for row in rows for entry in row.values()]
    expected = [theirs[token] for row, theirs in zip(rows, whole, strict=True) for token in row]
    torch.testing.assert_close(torch.tensor(found), torch.tensor(expected), rtol=0, atol=3e-4)


@pytest.mark.parametrize(
    ("family", "config"),
    [(f, {}) for f in FAMILIES] + [thorough(*each) for each in VARIANTS],
    ids=str,
)
def test_logprobs_and_greedy_tokens(save, family, config):
    model = tiny.random_model(family, **config)
    folder = save(model)
    assert_matches(model, folder, 16 if config else tiny.VOCAB_SIZE)
    expected = model.generate(TOKENS[None, :30], max_new_tokens=24, do_sample=False)[0, 30:]
    with LLM(folder, kv_cache="f32") as llm:
        (result,) = llm.generate(ids(TOKENS[:30].tolist()), greedy(24))
    assert result.outputs[0].token_ids == expected.tolist()


@pytest.mark.parametrize("scaling", SCALINGS, ids=str)
def test_rope_scaling(save, scaling):
    model = tiny.random_model(head_dim=32, rope_parameters={"rope_theta": 1e4} | scaling)
    assert (oracle(model) - oracle(tiny.random_model(head_dim=32))).abs().max() > 0.1
    assert_matches(model, save(model))


def test_longrope_takes_its_table_from_the_context_that_is_asked_for(save):
    tables = {"short_factor": [1.0, 1.1, 1.2, 1.5, 2, 2], "long_factor": [1.0, 2, 3, 5, 8, 9]}
    scaling = {"rope_type": "longrope", "rope_theta": 1e4} | tables
    model = tiny.random_model("phi3", rope_parameters=scaling, original_max_position_embeddings=160)
    folder = save(model)
    for tokens, longest in (TOKENS[:150], None), (TOKENS, 400):
        with LLM(folder, kv_cache="f32", max_model_len=longest) as llm:
            found = prompt_logprobs(llm, tokens.tolist(), tiny.VOCAB_SIZE)
        torch.testing.assert_close(found, oracle(model, tokens), rtol=0, atol=3e-4)
    with pytest.raises(OutsizeError, match="160"):
        ours(folder)


@pytest.mark.parametrize("family", ["gemma3", "mistral3", "qwen3_5", "qwen3_5_moe"])
@pytest.mark.parametrize("original_names", [True, False])
def test_the_text_half_of_a_multimodal_checkpoint(family, original_names, tmp_path):
    kind, tied = "mistral" if family == "mistral3" else f"{family}_text", family == "gemma3"
    text = tiny.random_model(kind, tie_word_embeddings=tied)
    vision = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 1}
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 1, "out_hidden_size": 72}
    config = AutoConfig.for_model(
        family, text_config=text.config.to_dict(), vision_config=vision, tie_word_embeddings=tied
    )
    whole = AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(tmp_path, save_original_format=original_names, max_shard_size="300KB")
    tiny.tokenizer().save_pretrained(tmp_path)
    assert_matches(text, tmp_path)


def test_rope_scaling_under_its_older_keys(save):
    scaling = {"rope_type": "linear", "factor": 2.0, "rope_theta": 300.0}
    folder = save(tiny.random_model(rope_parameters=scaling))
    expected = signature(folder)
    older = {"rope_scaling": {"type": "linear", "factor": 2.0}, "rope_theta": 300.0}
    edit_json(folder / "config.json", rope_parameters=None, **older)
    assert signature(folder) == expected


@pytest.mark.parametrize(
    "changes",
    [
        {"architectures": 3},
        {"rope_parameters": {"rope_type": []}},
        {"rope_parameters": YARN | {"rope_theta": 1}},
    ],
)
def test_a_config_of_nonsense_is_refused(save, changes):
    edit_json((folder := save(tiny.random_model())) / "config.json", **changes)
    with pytest.raises(OutsizeError, match=r"config\.json"):
        LLM(folder)


@pytest.mark.parametrize("kind", ["dynamic", "spiral"])
def test_an_unknown_rope_type_is_refused(save, kind):
    folder = save(tiny.random_model())
    scaling = {"rope_type": kind, "factor": 2.0, "rope_theta": 1e4}
    edit_json(folder / "config.json", rope_parameters=scaling)
    with pytest.raises(OutsizeError, match=kind):
        LLM(folder)


def test_each_precision_loses_what_it_should(tiny_folder):
    expected = oracle(tiny.random_model())

    def divergence(weights):
        return (expected.exp() * (expected - ours(tiny_folder, weights=weights))).sum(-1).mean()

    assert divergence("original") < 1e-5 < divergence("q8") < 5e-3 < divergence("q4") < 0.2
