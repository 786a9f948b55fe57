"""Every draft leaves every bit as it was, and drafting stops where it does not pay."""

import random
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from support import tiny
from support.adapters import save_adapter
from support.driving import flip_byte, greedy, signature

from outsize import LLM, OutsizeError, SamplingParams, StructuredOutputsParams
from outsize.engine import speculation
from outsize.engine.drafts import DraftToken, PromptLookup, Proposal
from outsize.engine.engine import Engine
from outsize.engine.speculation_cost import SpeculationCostModel
from outsize.planning import self_draft
from outsize.runtime.options import Options

pytestmark = pytest.mark.usefixtures("miniature")
TIGHT = {"ram": "1100KiB", "max_model_len": 600}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save(model(), tmp_path_factory.mktemp("deep"))


def model(**config):
    """Sure enough of its tokens for a rounded copy to agree."""
    result = tiny.random_model(**{"num_hidden_layers": 6, "intermediate_size": 184} | config)
    with torch.no_grad():
        for name, parameter in result.named_parameters():
            parameter *= 0.3 if "proj" in name else 1
    return result


def requests(seed):
    rng, pattern = random.Random(seed), StructuredOutputsParams(regex="([a-d]{3}, ){5,9}")
    for kind in range(6):
        prompt = rng.choices(range(3, 9), k=rng.randint(1, 60))
        fields = [
            {"temperature": 0, "max_tokens": 60, "ignore_eos": True},
            {"temperature": 0.7, "top_p": 0.9, "n": 2, "frequency_penalty": 0.2},
            {"temperature": 1.0, "structured_outputs": pattern},
            {"temperature": 0.3, "stop_token_ids": list(range(0, 250, 17))},
            {"temperature": 0, "logit_bias": dict.fromkeys([5, 6, 7], 20), "prompt_logprobs": 1},
            {"temperature": 0, "max_tokens": 2},
        ][kind]
        yield prompt, SamplingParams(**{"seed": seed, "max_tokens": 40, "logprobs": 2} | fields)


def run(folder, seed, adapter=None, **options):
    """Requests arrive at random steps, and are then repeated with their replies, from the cache."""
    rng, queue, made, drafted = random.Random(seed), list(requests(seed)), [], 0
    with closing(Engine.open(str(folder), Options.parse(**options))) as engine:
        while queue or engine.busy:
            if queue and (not engine.busy or rng.random() < 0.15):
                made.append(engine.submit(*queue.pop(), adapter=adapter).result)
            engine.step()
            drafted += engine.runner.draft_is_loaded
        for result in list(made):
            tokens = result.prompt_token_ids + result.outputs[0].token_ids
            made.append(engine.submit(tokens, greedy(3), adapter=adapter).result)
        while engine.busy:
            engine.step()
        assert engine.scheduler.cache.held_pages == 0
        counts = engine.speculator and engine.speculator.draft_tokens
    return [replace(result, num_cached_tokens=0) for result in made], counts, drafted


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("draft", ["lookup", "self", "model", "padded model", "MoE model"])
def test_same_bits(draft, folder, save, tmp_path):
    seed, options = (
        {"self": 10}.get(draft, len(draft)),
        {"self": {"ram": "1200KiB", "max_model_len": 200}}.get(draft, {}),
    )
    if "model" in draft:
        other = model(vocab_size=tiny.VOCAB_SIZE - 4, num_hidden_layers=1, hidden_size=84)
        other = tiny.random_model("mixtral") if "MoE" in draft else other
        options = {"draft": folder if draft == "model" else save(other)}
    save_adapter(model(), tmp_path / "a", lora_alpha=0.4, target_modules=["v_proj"])
    shared = {"lora": tmp_path / "a", "adapter": "a"} if draft in ("self", "model") else {}
    expected, _, _ = run(folder, seed, speculation="off", **shared)
    results, counts, drafted = run(folder, seed, **options | shared)
    assert results == expected
    assert min(counts.values()) > 0
    assert bool(drafted) == (draft != "lookup")
    if draft in ("self", "model"):
        assert counts["accepted"] > 80


@pytest.mark.usefixtures("eager")
def test_an_moe_drafts_for_itself_only_where_that_is_predicted_to_pay(save, monkeypatch):
    moe = save(tiny.random_model("mixtral", num_hidden_layers=4, intermediate_size=184))
    ram = (moe / "model.safetensors").stat().st_size * 9 // 10

    def reply():
        with closing(Engine.open(str(moe), Options.parse(ram=ram, max_model_len=32))) as engine:
            request, drafted = engine.submit([4], greedy(20, ignore_eos=True, logprobs=1)), False
            while engine.busy:
                engine.step()
                drafted |= engine.runner.draft_is_loaded
            assert engine.runner.plan.streamed
            return request.result.outputs, drafted

    expected, drafted = reply()
    assert not drafted
    monkeypatch.setattr(self_draft, "LEAST_GAIN", 0)
    assert reply() == (expected, True)


@pytest.mark.thorough
@pytest.mark.usefixtures("eager")
def test_the_self_draft_gives_way_to_a_long_context(folder):
    with closing(Engine.open(str(folder), Options.parse(**TIGHT))) as engine:
        request, loaded = engine.submit([4] * 100, greedy(490, ignore_eos=True)), []
        while engine.busy:
            engine.step()
            store = engine.runner.store
            loaded.append(engine.runner.draft_is_loaded)
            assert (
                engine.runner._draft.weights.size + store.weights.size + store.size
                < store.pool.capacity
            )
    assert len(request.result.outputs[0].token_ids) == 490
    assert any(loaded)
    assert not loaded[-1]


@pytest.mark.usefixtures("eager")
def test_a_self_draft_that_loses_its_trial_stays_away(folder, monkeypatch):
    with closing(Engine.open(str(folder), Options.parse(**TIGHT))) as engine:
        rate = property(lambda costs: 1 if costs is engine.speculator._cost_models[False] else 0.9)
        monkeypatch.setattr(SpeculationCostModel, "sequence_tokens_per_second", rate)
        engine.submit([4], greedy(80, ignore_eos=True))
        loaded = 0
        while engine.busy:
            engine.step()
            loaded += engine.runner.draft_is_loaded
        assert (loaded, engine.runner._draft.weights.size) == (speculation.TRIAL_STEPS, 0)


@pytest.mark.usefixtures("eager")
def test_a_damaged_or_homeless_self_draft_costs_only_speed(folder, cache_dir, caplog):
    def reply(**options):
        with LLM(folder, **TIGHT | options) as llm:
            return llm.generate("Why?", greedy(30, ignore_eos=True))[0].outputs

    expected = reply(speculation="off")
    assert not list(cache_dir.glob("models/*-q4-*"))
    assert reply(disk=50_000) == expected
    assert "without a 4-bit draft" in caplog.text
    assert reply() == expected
    (path,) = cache_dir.glob("models/*-q4-*/weights.outsize")
    flip_byte(path, 10)
    assert reply() == expected
    assert "fails its checksum" in caplog.text


@pytest.mark.usefixtures("eager")
def test_each_accepted_token_is_an_update_of_its_own(folder, call):
    with closing(Engine.open(str(folder), Options.parse(draft=folder))) as engine:
        (output,), steps = engine.submit([4], greedy(20, ignore_eos=True)).result.outputs, []
        while engine.busy:
            steps.append(engine.step())
    assert len(steps) < 12
    updates = [update for step in steps for update in step]
    assert [(u.length, u.is_last) for u in updates] == [(n, n == 20) for n in range(1, 21)]
    assert "".join(update.text for update in updates) == output.text
    command = "run", folder, "Hi", "--max-tokens", 30
    assert call(*command, "--draft", folder).out == call(*command, "--speculation", "off").out


def test_drafts_that_are_refused(folder, save):
    other = save(tiny.random_model())
    text = (other / "tokenizer.json").read_text()
    (other / "tokenizer.json").write_text(text.replace('"one"', '"uno"'))
    for options, message in [
        ({"draft": other}, "another tokenizer"),
        ({"draft": folder, "speculation": "off"}, "Leave one out"),
        ({"speculation": "on"}, "auto, off"),
    ]:
        with pytest.raises(OutsizeError, match=message):
            signature(folder, **options)


def test_lookup_continues_the_latest_longest_match():
    class Known(SimpleNamespace):
        __hash__ = object.__hash__

    def propose(tokens, *drafted):
        proposal = Proposal(Known(tokens=tokens), [DraftToken(token, 0, 0) for token in drafted])
        (found,) = PromptLookup().propose([proposal])
        return found and found.token

    assert propose([1, 2, 3, 4, 9, 2, 3, 5, 1, 2, 3]) == 4
    assert propose([2, 3, 4, 2, 3, 5, 2, 3]) == 5
    assert propose([1, 2, 3, 4, 1, 2], 3) == 4
    assert propose([1, 2, 3]) is None
    assert propose([7]) is None
    assert propose([256, 512, 0, 9, 1, 2]) is None  # The bytes match, but across tokens.


def test_costs_and_chances_are_learnt():
    rng, costs, token = random.Random(0), SpeculationCostModel(0.02), DraftToken(0, "kind", 0.9)
    for _ in range(60):
        tokens = rng.randint(1, 8)
        costs.observe_step(tokens, 0.1 + 0.05 * tokens, 1, 0.1 + 0.05 * tokens)
        costs.observe_acceptance([token] * 3, accepted=0)
    assert costs.token_seconds == pytest.approx(0.05, rel=0.1)
    assert costs.chance(token) < costs.tokens_per_second * costs.token_seconds
    for _ in range(2000):
        costs.observe_step(1, 0.15, 1, 0.15)
    assert costs.chance(token) > 0.8  # So it is tried again.
