"""Tables that stay on the drive. The oracle is the same matrix, used as a plain embedding."""

import os
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import gguf_files, tiny, tuning
from support.driving import greedy, ids, signature
from support.marks import thorough
from support.tables import embed_by_table

import outsize
from outsize import LLM, OutsizeError
from outsize.models import families, llama
from outsize.ops import lookup
from outsize.ops.eager import EagerOps


def replies(model, **options):
    """Of a batch that shrinks, so that steps of several sizes are replayed."""
    prompts = [ids(range(5, 5 + 7 * length, 7)) for length in (3, 30, 14)]
    params = [greedy(count, logprobs=1, ignore_eos=True) for count in (20, 6, 12)]
    with LLM(model, speculation="off", **options) as llm:
        return [result.outputs for result in llm.generate(prompts, params)]


@pytest.mark.usefixtures("miniature")
@pytest.mark.parametrize("weights", ["original", "q8"])
def test_rows_are_those_of_an_embedding_in_replayed_steps(weights, save, monkeypatch):
    folder = save(tiny.random_model(dtype=torch.bfloat16))
    expected, calls, look_up = replies(folder, weights=weights), [], EagerOps.look_up
    embed_by_table(monkeypatch)
    monkeypatch.setattr(lookup, "REQUEST_TOKENS", 20)
    monkeypatch.setattr(EagerOps, "look_up", lambda *given: calls.append(1) or look_up(*given))
    assert replies(folder, weights=weights) == expected
    assert 20 < len(calls) < 32  # One for each step's embedding, and few for the block.


@pytest.mark.parametrize(
    "kind", ["Q8_0", "IQ4_NL", *map(thorough, ["Q4_0", "Q4_K", "Q6_K", "F16"])]
)
def test_quantised_rows_of_a_gguf_file(kind, tmp_path, monkeypatch):
    gguf_files.write(gguf_files.small_model(), path := tmp_path / "model.gguf", [kind])
    expected = signature(path)
    embed_by_table(monkeypatch)
    assert signature(path) == expected


@pytest.mark.usefixtures("miniature", "fixed_rates")
@pytest.mark.parametrize("lora", [{}, {"lora_rank": 4}], ids=["full", "lora"])
def test_training_gives_the_same_bits(lora, tiny_folder, tmp_path, monkeypatch):
    def train(name, **options):
        options |= {"batch_size": 2, "max_steps": 2, "lr": 1e-2} | lora
        return tuning.tensors(outsize.train(tiny_folder, rows, tmp_path / name, **options))

    rows = tuning.chats(4, longest=12)
    expected = train("embedding")
    embed_by_table(monkeypatch)
    least = tuning.smallest_budget(tiny_folder, rows, tmp_path / "none", batch_size=2, **lora)
    torch.testing.assert_close(train("table", ram=least), expected, rtol=0, atol=0)


def test_a_file_that_changes_under_a_table_is_noticed(save, monkeypatch):
    embed_by_table(monkeypatch)
    with LLM(folder := save(tiny.random_model())) as llm:
        llm.generate("Why?", greedy(4))
        os.utime(folder / "model.safetensors", (0, 0))
        with pytest.raises(OutsizeError, match="was changed"):
            llm.generate("Why not?", greedy(4))


@pytest.mark.usefixtures("fixed_rates")
def test_a_table_of_integers_is_looked_up_as_floats_and_never_changes(save, tmp_path, monkeypatch):
    model = tiny.random_model()
    numbers = torch.randint(-3, 4, model.model.embed_tokens.weight.shape)
    folder = save(model)
    tensors = load_file(folder / "model.safetensors") | {"model.numbers": numbers}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    model.model.embed_tokens.weight.data += numbers
    expected = replies(save(model))

    def build(config, weights):
        table = weights.integer_table("model.numbers", *numbers.shape)
        first, *others = (plain := llama.build(config, weights)).blocks

        def block(ops, hidden, batch):
            return first(ops, ops.add(hidden, ops.look_up(table, batch)), batch)

        vars(block).update(vars(first))
        return replace(plain, blocks=[block, *others])

    monkeypatch.setitem(families.FAMILIES, "llama", build)
    assert replies(folder) == expected
    out = outsize.train(folder, tuning.chats(2), tmp_path / "out", max_steps=1, weight_decay=0.5)
    assert (saved := tuning.tensors(out)["model.numbers"]).dtype == torch.int64
    assert saved.equal(numbers)
