"""Code written for vLLM: each of its keywords is honoured, or gets advice."""

import pickle
from dataclasses import replace

import pytest
import torch
from support import tiny
from support.adapters import save_adapter
from support.driving import greedy, ids

import outsize
from outsize import LLM, OutsizeError, SamplingParams, StructuredOutputsParams


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    save_adapter(tiny.random_model(), folder := tmp_path_factory.mktemp("adapter"))
    return folder


@pytest.fixture(scope="module")
def llm(tiny_folder, adapter, tmp_path_factory):
    options = {"lora": {"tuned": adapter}, "cache_dir": tmp_path_factory.mktemp("cache")}
    with LLM(tiny_folder, kv_cache="f32", speculation="off", **options) as llm:
        yield llm


def reply(llm, params, prompt="Why?", **options):
    return llm.generate(prompt, params, **options)[0].outputs[0]


def test_ruled_out_tokens_give_what_transformers_gives(llm):
    model, prompt = tiny.random_model(), [0, 40, 50, 60]

    def expected(**options):
        options |= {"max_new_tokens": 12, "do_sample": False}
        return model.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()

    def ours(**fields):
        return reply(llm, greedy(12, **fields), ids(prompt)).token_ids

    allowed = list(range(40, 90, 3))
    only = expected(prefix_allowed_tokens_fn=lambda *_: allowed)
    assert ours(allowed_token_ids=allowed) == only
    ending = {"eos_token_id": [tiny.EOS, only[1]], "prefix_allowed_tokens_fn": lambda *_: allowed}
    later = ours(allowed_token_ids=allowed, stop_token_ids=only[1:2], min_tokens=6)
    assert later == expected(min_new_tokens=6, **ending) != only[: len(later)]
    word = llm.get_tokenizer().decode(only[2:4])
    without = expected(bad_words_ids=[only[2:4]], prefix_allowed_tokens_fn=lambda *_: allowed)
    assert ours(allowed_token_ids=allowed, bad_words=[word]) == without != only


def test_min_tokens_holds_off_every_kind_of_stop(llm):
    eager = reply(llm, greedy(20, logit_bias={tiny.EOS: 100}, min_tokens=5))
    assert (len(eager.token_ids), eager.finish_reason) == (6, "stop")
    letter = tiny.word_ids("a")
    stopped = reply(llm, greedy(20, allowed_token_ids=letter, stop="a", min_tokens=5))
    assert (stopped.text, stopped.stop_reason) == ("aaaaa", "a")


def test_a_bad_word_cannot_be_spelled_with_other_tokens(llm):
    pieces = tiny.word_ids("S", "T", "ST", "O", "R", "OR", "Y")
    params = SamplingParams(n=4, seed=0, max_tokens=150, temperature=50, allowed_token_ids=pieces)

    def said(params):
        return " ".join(output.text for output in llm.generate("Hi", params)[0].outputs)

    assert "STOR" in said(params)
    assert "STOR" not in (without := said(replace(params, bad_words=["STOR"])))
    assert "STO" in without


def test_ruled_out_tokens_and_a_grammar(llm):
    either = StructuredOutputsParams(choice=["yes", "no"])
    for banned, left in ("yes", "no"), ("no", "yes"):
        assert reply(llm, greedy(structured_outputs=either, bad_words=[banned[0]])).text == left
    with pytest.raises(OutsizeError, match="No token can follow"):
        reply(llm, greedy(structured_outputs=either, bad_words=["y", "n"]))


def test_speculation_changes_no_bit_of_them(llm, tiny_folder, eager):
    letters = tiny.word_ids(*"abc")
    fields = {"allowed_token_ids": [tiny.EOS, *letters], "bad_words": ["aaa", "bcb", "cc"]}
    params = [
        SamplingParams(seed=1, temperature=heat, max_tokens=60, min_tokens=40, logprobs=1, **fields)
        for heat in (0, 1)
    ]
    prompts = ["aaabcbccabc" * 3] * 2
    with LLM(tiny_folder, kv_cache="f32") as drafting:
        results = drafting.generate(prompts, params)
        assert min(drafting._engine.speculator.draft_tokens.values()) > 0
    assert [r.outputs for r in results] == [r.outputs for r in llm.generate(prompts, params)]
    for (output,) in (result.outputs for result in pickle.loads(pickle.dumps(results))):
        assert len(output.token_ids) > 40
        assert not any(word in output.text for word in fields["bad_words"])


def test_a_seed_and_a_dtype_for_the_whole_llm(llm, tiny_folder):
    def replies(**options):
        usual = {"trust_remote_code": True, "tensor_parallel_size": 1, "quantization": None}
        with LLM(tiny_folder, **usual, **options) as seeded:
            first, second = seeded.generate(["Hi", "Hi"], SamplingParams(best_of=1))
            return first.outputs[0].token_ids, second.outputs[0].token_ids, reply(seeded, greedy())

    first, second, exact = replies(seed=3, dtype=torch.float32)
    assert first != second
    assert (first, second) == replies(seed=3, dtype="float")[:2] != replies(seed=4)[:2]
    assert exact == reply(llm, greedy())


def test_a_lora_request_chooses_an_adapter(llm, adapter):
    request = outsize.LoRARequest("any name", 1, str(adapter))
    tuned = reply(llm, greedy(), adapter="tuned")
    assert reply(llm, greedy(), lora_request=request) == tuned != reply(llm, greedy())
    mixed = llm.generate(["Why?"] * 2, greedy(), lora_request=[None, request], priority=[1, 0])
    assert [result.outputs[0] for result in mixed] == [reply(llm, greedy()), tuned]
    with pytest.raises(OutsizeError, match=r"lora=\{'sql': 'elsewhere'\}"):
        reply(llm, greedy(), lora_request=outsize.LoRARequest("sql", 2, "elsewhere"))


@pytest.mark.parametrize(
    ("target", "keywords", "advice"),
    [
        ("LLM", {"dtype": "half"}, 'Use dtype="auto"'),
        ("LLM", {"gpu_memory_utilization": 0.9}, "vram="),
        ("LLM", {"tensor_parallel_size": 2}, "--parallel"),
        ("LLM", {"enable_lora": True}, "lora="),
        ("LLM", {"revision": "main"}, "Hugging Face id"),
        ("LLM", {"max_model_length": 9}, "Did you mean max_model_len"),
        ("params", {"guided_decoding": object()}, "structured_outputs"),
        ("params", {"max_new_tokens": 9}, "Did you mean max_tokens"),
        ("params", {"min_tokens": 17}, "from 0 to 16"),
        ("params", {"bad_words": "word"}, "a list"),
        ("params", {"allowed_token_ids": []}, "empty"),
        ("generate", {"prompt_token_ids": [[1]]}, "Give each prompt as"),
        ("generate", {"lora_request": "tuned"}, "adapter="),
        ("generate", {"sampling_params": None, "priority": 1}, "for each prompt"),
        ("chat", {"mm_processor_kwargs": {"fps": 1}}, "max_image_tokens"),
    ],
)
def test_the_rest_get_advice(llm, tiny_folder, target, keywords, advice):
    attempts = {
        "LLM": lambda: LLM(tiny_folder, **keywords),
        "params": lambda: SamplingParams(**keywords),
        "generate": lambda: llm.generate("Hi", **keywords),
        "chat": lambda: llm.chat([{"role": "user", "content": "Hi"}], **keywords),
    }
    with pytest.raises(OutsizeError, match=advice):
        attempts[target]()
