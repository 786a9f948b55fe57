"""What a reply holds and when it ends, on models that recite a known text."""

import random
from contextlib import closing

import pytest
import torch
from support import tiny
from support.driving import edit_json, greedy, ids
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from outsize import LLM, OutsizeError, SamplingParams
from outsize.engine.engine import Engine
from outsize.runtime.options import Options
from outsize.text import tokenizer
from outsize.text.reply import IncrementalDetokenizer

START = tiny.word_ids("?")


@pytest.fixture
def recite(save):
    """Gives the output, and the pieces that it was streamed in."""

    def run(script, eos=tiny.EOS, **fields):
        folder = save(tiny.reciting_model([*START, *script]))
        edit_json(folder / "generation_config.json", eos_token_id=eos)
        with closing(Engine.open(str(folder), Options.parse())) as engine:
            request, pieces = engine.submit(START, greedy(len(script), **fields)), []
            while engine.busy:
                pieces += [update.text for update in engine.step()]
        (output,) = request.result.outputs
        assert "".join(pieces) == output.text
        return output, pieces

    return run


@pytest.fixture(scope="module")
def llm(tiny_folder, tmp_path_factory):
    with LLM(tiny_folder, max_model_len=64, cache_dir=tmp_path_factory.mktemp("cache")) as llm:
        yield llm


@pytest.mark.parametrize(("include", "text"), [(False, "one two "), (True, "one two STOP")])
def test_a_stop_string_that_starts_mid_token_and_spans_three(recite, include, text):
    script = tiny.word_ids("one", " ", "two ST", "O", "P three", "Y")
    output, _ = recite(script, stop=["never", "STOP"], include_stop_str_in_output=include)
    assert (output.text, output.finish_reason, output.stop_reason) == (text, "stop", "STOP")
    assert output.token_ids == script[:5]


def test_a_near_match_is_released(recite):
    output, pieces = recite(tiny.word_ids("two ST", "O", "R", "Y", "ST"), stop="STOP")
    assert pieces == ["two ", "", "STOR", "Y", "ST"]
    assert output.finish_reason == "length"


@pytest.mark.parametrize("seed", range(5))
def test_the_text_does_not_depend_on_where_tokens_cut_it(seed):
    rng = random.Random(seed)
    for _ in range(300):
        text, *stops = ("".join(rng.choices("aab語🙂", k=k)) for k in (25, 3, 4))
        ends = [n for n in range(len(text) + 1) if text[:n].endswith(tuple(stops))]
        reply, data, released = IncrementalDetokenizer(stops, include_stop=True), text.encode(), ""
        while data and not reply.stopped_by:
            cut = rng.randint(1, 7)
            released, data = released + reply.add(data[:cut]), data[cut:]
        assert released + reply.finish() == text[: min(ends, default=None)]


def test_characters_split_across_tokens(recite):
    script = tiny.tokenizer().encode("🙂語", add_special_tokens=False)
    output, pieces = recite(script, logprobs=0)
    assert pieces == ["", "", "", "🙂", "", "", "語"]
    scores = [step[token] for step, token in zip(output.logprobs, script, strict=True)]
    assert b"".join(score.bytes for score in scores) == "🙂語".encode()
    assert scores[0].decoded_token == "\\xf0"
    assert recite(script[:-1])[0].text == "🙂"


def test_sentencepiece_style_tokens_keep_their_spaces_and_bytes(tmp_path):
    pieces = ["<unk>", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path)
    ours = tokenizer.Tokenizer(tmp_path, list(tmp_path.iterdir()))
    assert b"".join(map(ours.token_bytes, ours.encode("ab  a🙂"))).decode() == " ab  a🙂"


def test_exactly_one_bos(llm):
    results = [
        *llm.generate(["Hi", "<s>Hi"], greedy(1)),
        *llm.chat([{"role": "user", "content": "Hi"}], greedy(1)),
    ]
    for result in results:
        assert result.prompt_token_ids[0] == tiny.BOS
        assert result.prompt_token_ids.count(tiny.BOS) == 1


@pytest.mark.parametrize("end", [tiny.EOS, tiny.END_OF_TURN])
def test_any_eos_id_stops_and_an_unknown_one_does_no_harm(recite, end):
    one, y = tiny.word_ids("one", "Y")
    script, eos = [one, tiny.VOCAB_SIZE - 1, end, y], [tiny.END_OF_TURN, tiny.EOS, 99_999]
    output, _ = recite(script, eos)
    assert (output.text, output.finish_reason, output.stop_reason) == ("one", "stop", None)
    assert output.token_ids == script[:3]
    assert recite(script, eos, ignore_eos=True)[0].text == "oneY"
    kept = recite(script, eos, ignore_eos=True, skip_special_tokens=False)[0].text
    assert kept == f"one{tiny.SPECIAL[end]}Y"


def test_stop_token_ids(recite):
    script = tiny.word_ids("one", "Y", "OR")
    output, _ = recite(script, stop_token_ids=[script[1]])
    assert (output.text, output.stop_reason) == ("one", script[1])


def test_seeded_choices_differ_and_repeat(llm):
    def choices(seed):
        (result,) = llm.generate("Hi", SamplingParams(n=4, seed=seed, max_tokens=12))
        assert [output.index for output in result.outputs] == [0, 1, 2, 3]
        return [tuple(output.token_ids) for output in result.outputs]

    assert choices(7) == choices(7)
    assert len({*choices(7), *choices(8)}) == 8


def test_the_end_of_the_context(llm):
    (output,) = llm.generate(ids([5] * 63), greedy(10, ignore_eos=True))[0].outputs
    assert (len(output.token_ids), output.finish_reason) == (1, "length")
    for length in 64, 99:
        with pytest.raises(OutsizeError, match=f"{length} tokens.* holds 64"):
            llm.generate([ids([5]), ids([5] * length)])
    assert llm.generate(ids([5] * 63), greedy(1))[0].outputs[0] == output


def test_logprobs_are_the_models_own_whatever_the_sampling(llm):
    params = SamplingParams(temperature=2, logit_bias={9: 100}, logprobs=3, max_tokens=3)
    (result,) = llm.generate(ids([5, 6]), params)
    (output,) = result.outputs
    assert output.token_ids == [9, 9, 9]
    with torch.no_grad():
        expected = tiny.random_model()(torch.tensor([[5, 6, 9, 9]])).logits[0, 1:].log_softmax(-1)
    for step, row in zip(output.logprobs, expected, strict=True):
        order = row.argsort(descending=True).tolist()
        assert {token: score.rank for token, score in step.items()} == {
            token: order.index(token) + 1 for token in (9, *order[:3])
        }
        assert step[9].logprob == pytest.approx(float(row[9]), abs=0.01)
    assert output.cumulative_logprob == sum(step[9].logprob for step in output.logprobs)


def test_prompt_logprobs_are_whole_after_a_cache_hit(llm):
    prompt = ids(range(10, 60))
    (first,) = llm.generate(prompt, greedy(0, prompt_logprobs=0))
    assert llm.generate(prompt, greedy(1))[0].num_cached_tokens == 48
    (again,) = llm.generate(prompt, greedy(2, prompt_logprobs=0))
    assert again.prompt_logprobs == first.prompt_logprobs
    assert [scores and list(scores) for scores in first.prompt_logprobs] == [
        None,
        *([token] for token in range(11, 60)),
    ]
    assert first.outputs[0].token_ids == []


def test_chat_takes_several_conversations_and_text_parts(llm):
    plain = [{"role": "user", "content": "Hi"}]
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    first, second = llm.chat([plain, parts], greedy())
    assert first.prompt == second.prompt == "<s>user: Hi<|end|>\nassistant: "
    assert first.outputs == second.outputs
    with pytest.raises(OutsizeError, match="not text"):
        llm.chat([{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}])


@pytest.mark.parametrize(
    ("prompt", "fields", "complaint"),
    [
        (ids([]), {}, "empty"),
        (ids([tiny.VOCAB_SIZE]), {}, "from 0 to 274"),
        (ids([-1]), {}, "from 0 to 274"),
        (ids([1.5]), {}, "1.5"),
        ({"text": "Hi"}, {}, "must be a string"),
        ([[1, 2]], {}, "must be a string"),
        ("a\ud800", {}, "UTF-8"),
        ("Hi", {"logit_bias": {999: 1}}, "logit_bias has 999"),
        ("Hi", {"logit_bias": {"3": 1}}, "key of logit_bias"),
        ("Hi", {"temperature": float("nan")}, "temperature"),
        ("Hi", {"top_p": 0}, "top_p"),
        ("Hi", {"n": 10**9}, "n must"),
        ("Hi", {"max_tokens": -1}, "max_tokens"),
        ("Hi", {"stop": [""]}, "Each stop"),
    ],
    ids=ascii,
)
def test_bad_input_is_named(llm, prompt, fields, complaint):
    with pytest.raises(OutsizeError, match=complaint):
        llm.generate(prompt, SamplingParams(**fields))


def test_weights_that_are_not_finite_give_an_error_not_text(save):
    model = tiny.random_model()
    model.model.layers[1].mlp.up_proj.weight.data[3, 3] = torch.nan
    folder = save(model)
    with LLM(folder) as llm, pytest.raises(OutsizeError, match="not finite"):
        llm.generate("Hi")
    with pytest.raises(OutsizeError, match=r"layers\.1\.mlp\.up_proj.*not finite"):
        LLM(folder, weights="q8")
