"""LoRA adapters, against PEFT."""

import shutil
from contextlib import closing

import pytest
import torch
from support import tiny
from support.adapters import save_adapter
from support.driving import edit_json, greedy, ids

from outsize import LLM, OutsizeError
from outsize.engine.engine import Engine
from outsize.runtime.options import Options

TOKENS = list(range(3, 70))


@pytest.fixture
def adapter(tmp_path):
    save_adapter(tiny.random_model(), tmp_path / "a")
    return tmp_path / "a"


def reply(llm, name):
    (result,) = llm.generate(ids(TOKENS), greedy(ignore_eos=True), adapter=name)
    return result.outputs[0].cumulative_logprob, result.num_cached_tokens


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("tied", "config"),
    [
        (False, {}),
        (False, {"r": 19, "lora_alpha": 7, "use_rslora": True, "dtype": torch.bfloat16}),
        (False, {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1]}),
        (False, {"rank_pattern": {"up_proj": 9}, "alpha_pattern": {"1.mlp.down_proj": 40}}),
        (False, {"target_modules": ["lm_head", "k_proj"], "dtype": torch.float16}),
        (True, {"target_modules": ["lm_head"]}),
    ],
    ids=str,
)
def test_logprobs_match_peft(save, tmp_path, tied, config):
    model = tiny.random_model(tie_word_embeddings=tied, attention_bias=True)
    folder, tokens = save(model), torch.tensor([TOKENS])
    with torch.no_grad():
        expected = [model(tokens).logits[0]]
        expected.append(save_adapter(model, tmp_path / "a", **config)(tokens).logits[0])
    expected = torch.stack(expected).log_softmax(-1)[:, range(len(TOKENS) - 1), TOKENS[1:]]
    with LLM(folder, lora=tmp_path / "a", kv_cache="f32") as llm:
        results = llm.generate([ids(TOKENS)] * 2, greedy(0, prompt_logprobs=0), adapter=[None, "a"])
    actual = [[next(iter(row.values())).logprob for row in r.prompt_logprobs[1:]] for r in results]
    assert (expected[0] - expected[1]).abs().max() > 0.1
    torch.testing.assert_close(torch.tensor(actual), expected, rtol=0, atol=3e-4)


@pytest.mark.usefixtures("miniature")
@pytest.mark.parametrize("weights", ["original", "q8"])
def test_more_adapters_than_fit_give_the_bits_that_each_gives_alone(tiny_folder, tmp_path, weights):
    for seed in range(7):
        save_adapter(tiny.random_model(), tmp_path / f"all/{seed}", seed)
    names = [None, *"0123456", *"6204"]
    with LLM(tiny_folder, lora=tmp_path / "all", weights=weights, threads=1) as llm:
        expected = [reply(llm, name)[0] for name in names]
    assert len(set(expected)) == 8

    options = Options.parse(ram="4MiB", weights=weights, lora=tmp_path / "all", threads=3)
    with closing(Engine.open(str(tiny_folder), options)) as engine:
        requests = [engine.submit(TOKENS, greedy(ignore_eos=True), adapter=n) for n in names]
        pool, mixed = engine.runner.store.adapters, 0
        while engine.busy:
            mixed = max(mixed, len({update.request.adapter for update in engine.step()}))
            assert pool.size <= pool.limit
    assert [request.result.outputs[0].cumulative_logprob for request in requests] == expected
    assert mixed > 2
    assert pool.loads > 7


def test_cached_pages_never_outlive_an_adapters_content(tiny_folder, adapter):
    with LLM(tiny_folder, lora={"a": adapter}, prompt_cache=True) as llm:
        base, first = reply(llm, None), reply(llm, "a")
        assert reply(llm, "a") == (first[0], 64)
        save_adapter(tiny.random_model(), adapter, seed=1)
        second = reply(llm, "a")
        edit_json(adapter / "adapter_config.json", lora_alpha=3)
        third = reply(llm, "a")
    assert len({base, first, second, third}) == 4
    assert base[1] == first[1] == second[1] == third[1] == 0
    with LLM(tiny_folder, lora={"b": adapter}) as llm:
        assert reply(llm, "b") == third


def test_an_adapter_that_vanishes_ends_only_its_own_request(tiny_folder, adapter):
    with closing(Engine.open(str(tiny_folder), Options.parse(lora=adapter))) as engine:
        victim, other = (engine.submit(TOKENS, greedy(), adapter=name) for name in ("a", None))
        shutil.rmtree(adapter)
        while engine.busy:
            engine.step()
        assert "Cannot read" in str(victim.error)
        assert (other.error, len(other.result.outputs[0].token_ids)) == (None, 8)
        assert engine.runner.store.adapters.size == engine.scheduler.cache.held_pages == 0


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"init_lora_weights": "pissa"}, "changes the base"),
        ({"lora_alpha": "high"}, "lora_alpha"),
    ],
    ids=str,
)
def test_other_kinds_of_adapter_are_refused(tiny_folder, adapter, changes, complaint):
    edit_json(adapter / "adapter_config.json", **changes)
    with pytest.raises(OutsizeError, match=complaint):
        LLM(tiny_folder, lora=adapter)


def test_mistaken_adapters_are_named(tiny_folder, adapter, save, tmp_path):
    with pytest.raises(OutsizeError, match=r"does not fit this model at .*mlp"):
        LLM(save(tiny.random_model(intermediate_size=64)), lora=adapter)
    with pytest.raises(OutsizeError, match="a folder with adapters"):
        LLM(tiny_folder, lora=tmp_path / "nothing")
    with LLM(tiny_folder, lora=adapter) as llm, pytest.raises(OutsizeError, match="no adapter"):
        reply(llm, str(adapter))
