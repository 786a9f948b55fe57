"""Chats with images: the replies of `transformers`, and the same bits however they are run."""

import random
import re
import shutil
from contextlib import closing
from functools import partial
from unittest import mock

import pytest
import torch
from support import gguf_files, mmproj_files, ranked, templates, tiny, vision
from support.driving import greedy, smallest_budget
from support.images import PARAMS, asking, replies_of_ranks, saved, submit, their_inputs
from support.marks import thorough
from support.vision import picture

from outsize import LLM, OutsizeError, SamplingParams
from outsize.engine.engine import Engine
from outsize.memory import weight
from outsize.runtime import image_memory
from outsize.runtime.options import Options
from outsize.runtime.vision import Vision
from outsize.system.sizes import KIB
from outsize.text.chat import ChatTemplate
from outsize.text.image_parts import MessageImages
from outsize.text.images import InputImage

FIRST, SECOND, THIRD = picture(50, 37, 1), picture(21, 60, 2), picture(33, 33, 3)
CHAT = [
    asking("Look: ", FIRST, "and", SECOND),
    {"role": "assistant", "content": "I see."},
    asking(THIRD, "Which is it?"),
]
FAMILIES = ["idefics3", "qwen3_5", "gemma3", *map(thorough, ("gemma4", "qwen3_5_moe", "qwen4_exp"))]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    known = {}

    def folder_and_model(family):
        if family not in known:
            folder = tmp_path_factory.mktemp(family)
            known[family] = folder, vision.tiny_vlm(folder, family)
        return known[family]

    return folder_and_model


def bits(result):
    return [(each.token_ids, each.cumulative_logprob) for each in result.outputs]


def finish(engine):
    while engine.busy:
        engine.step()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_reply_is_that_of_transformers(family, made):
    folder, model = made(family)
    inputs = their_inputs(family, CHAT)
    with LLM(folder, kv_cache="f32") as llm:
        (result,) = llm.chat(CHAT, PARAMS)
    assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
    theirs = model.generate(
        **inputs, max_new_tokens=6, do_sample=False, eos_token_id=None, output_logits=True,
        return_dict_in_generate=True,
    )  # fmt: skip
    (output,) = result.outputs
    assert output.token_ids == theirs.sequences[0, -6:].tolist()
    expected = torch.cat(theirs.logits).log_softmax(-1).max(-1).values
    found = [
        scores[token].logprob
        for token, scores in zip(output.token_ids, output.logprobs, strict=True)
    ]
    assert found == pytest.approx(expected.tolist(), abs=2e-4)


@pytest.mark.parametrize("family", [*map(thorough, FAMILIES[:2]), *FAMILIES[2:]])
def test_the_same_bits_in_any_chunks_and_company(family, made):
    folder, _ = made(family)
    chats = [CHAT, [asking(SECOND, "What?")], [asking("A text alone.")], [CHAT[0]]]
    expected, forking = [], SamplingParams(n=2, seed=3, max_tokens=6, ignore_eos=True)
    with closing(Engine.open(str(folder), Options.parse())) as engine:
        for chat in chats:
            expected.append(submit(engine, chat, forking).result)
            finish(engine)
            engine._stepper.reset()
        longest = max(len(span) for x in submit(engine, CHAT).images for span in (*x.spans, "1"))
        for step_tokens, target in (longest, None), (longest + 6, None), (512, 1e-9):
            engine._reset()
            engine.images._memory.idle.evict(0)
            engine.scheduler.step_tokens, engine.step_time.target = step_tokens, target
            requests = []
            for chat in chats:
                requests.append(submit(engine, chat, forking))
                for _ in range(7):
                    engine.step()
                if engine.scheduler.running:
                    engine.scheduler.preempt_last()
            finish(engine)
            assert [bits(each.result) for each in requests] == list(map(bits, expected))


@pytest.mark.thorough
@pytest.mark.usefixtures("miniature")
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_an_image_in_a_context_that_spills(family, made):
    opening = partial(LLM, made(family)[0], max_model_len=640)
    chat, params = [asking("So. " * 80, FIRST, "Why?")], greedy(4, prompt_logprobs=0)
    with opening() as llm:
        (expected,) = llm.chat(chat, params)
    ram, more = smallest_budget(lambda ram: opening(ram=ram)), 1024 * KIB
    with opening(ram=ram + more, image_memory=more) as llm:
        (found,) = llm.chat(chat, params)
        assert llm._engine.runner.store.spilled.written_bytes
    assert (bits(found), found.prompt_logprobs) == (bits(expected), expected.prompt_logprobs)


def test_a_picture_is_encoded_once(made, tmp_path):
    options = {"prompt_cache": True, "cache_dir": tmp_path}
    with LLM(folder := made("idefics3")[0], **options) as llm:
        images = llm._engine.images

        def ask(*pieces):
            (result,) = llm.chat([asking(*pieces)], PARAMS)
            return result

        first = ask(FIRST, "What is on the left, and what on the right?")
        second = ask(FIRST, "What is on the left, and why?")
        assert second.num_cached_tokens > len(second.prompt_token_ids) - 40
        assert (images.encoded, images.reused) == (1, 0)
        moved = ask("Now this. ", FIRST, "Well?")
        assert (moved.num_cached_tokens, images.encoded, images.reused) == (0, 1, 1)
        other = ask(picture(*FIRST.size, seed=9), "What is on the left, and what on the right?")
        assert other.prompt_token_ids == first.prompt_token_ids
        assert (other.num_cached_tokens, images.encoded) == (0, 2)
        assert bits(other) != bits(first)
    with LLM(folder, **options) as llm, mock.patch.object(InputImage, "decode", None):
        (again,) = llm.chat([asking(FIRST, "What is on the left, and why?")], PARAMS)
    assert bits(again) == bits(second)


def test_streams_go_on_while_a_picture_is_encoded(made):
    with closing(Engine.open(str(made("idefics3")[0]), Options.parse())) as engine:
        stream = submit(engine, [asking("Go on.")], greedy(500, ignore_eos=True))
        (output,) = stream.result.outputs
        while not output.token_ids:
            engine.step()
        engine.step_time.target = 1e-9
        dropped, request = (submit(engine, [asking(each)]) for each in (SECOND, FIRST))
        for _ in range(4):
            engine.step()
        engine.cancel(dropped)  # In the midst of its image.
        steps, before = 0, len(output.token_ids)
        while not engine.images.encoded:
            engine.step()
            steps += 1
        assert len(output.token_ids) - before >= steps > len(request.images[0].tiles)
        engine.cancel(stream, request)
        assert engine.images._memory.size == 0


@pytest.mark.usefixtures("miniature")
@pytest.mark.parametrize("family", ["qwen3_5", thorough("gemma3"), thorough("idefics3")])
def test_images_borrow_their_memory(family, tmp_path, monkeypatch):
    vision.tiny_vlm(folder := tmp_path / "model", family, text={"intermediate_size": 640})
    monkeypatch.setattr(weight, "SLAB_BYTES", 48 * KIB)
    opening = partial(LLM, folder, max_model_len=640, speculation="off")
    chats = [[asking("A text alone. " * 20)], CHAT, [asking(SECOND, "What?")], CHAT[:1]]
    with opening() as llm:
        expected = list(map(bits, llm.chat(chats, PARAMS)))
    ram = smallest_budget(lambda ram: opening(ram=ram))
    with mock.patch.object(Vision, "find", return_value=None):
        assert smallest_budget(lambda ram: opening(ram=ram)) == ram
    monkeypatch.setattr(image_memory, "MIB", KIB)
    with opening(ram=ram) as llm, pytest.raises(OutsizeError, match="can be spared") as refusal:
        llm.chat(CHAT, PARAMS)
    ram += int(re.search(r"(\d+)MiB more of --ram", str(refusal.value))[1]) * KIB

    with opening(ram=ram) as llm:
        engine, store, withheld = llm._engine, llm._engine.runner.store, []
        engine.step_time.target = 1e-9 if family == "gemma3" else None
        requests = [submit(engine, chat) for chat in chats]
        while engine.busy:
            engine.step()
            withheld.append(engine.scheduler.cache._withheld)
            assert store.pool.spare(store.in_use) >= 0
        assert [bits(each.result) for each in requests] == expected
        assert any(withheld), "KV pages made way"
        engine.cancel(*requests)
        assert not engine.scheduler.cache._withheld
        if family != "qwen3_5":
            crowd(engine, chats, expected)


def crowd(engine, chats, expected):
    """Long texts take the pages that images need, and requests come and go at random."""
    rng, requests = random.Random(0), []
    for number in range(16):
        engine.step_time.target = rng.choice([None, 1e-9, 1e-3])
        submit(engine, [asking(f"{number} " * rng.randint(10, 150))], greedy(30, ignore_eos=True))
        requests.append((place := rng.randrange(len(chats)), submit(engine, chats[place])))
        for _ in range(rng.randrange(12)):
            engine.step()
        if rng.random() < 0.2:
            engine.cancel(requests.pop(rng.randrange(len(requests)))[1])
    engine.step_time.target = None
    finish(engine)
    assert [bits(each.result) for _, each in requests] == [expected[n] for n, _ in requests]
    assert engine.scheduler.preemptions


def test_the_forms_of_python_and_of_the_command(made, call, tmp_path):
    folder, _ = made("qwen3_5")
    for name, image in ("a.png", FIRST), ("b.png", SECOND):
        image.save(tmp_path / name)
    with LLM(folder) as llm:
        (expected,) = llm.chat([asking(FIRST, SECOND, "Why?")], greedy())
        (result,) = llm.chat([asking(saved(FIRST), tmp_path / "b.png", "Why?")], greedy())
        assert bits(result) == bits(expected)
        text = llm.get_tokenizer().apply_chat_template(
            [asking(FIRST, SECOND, "Why?")], tokenize=False, add_generation_prompt=True
        )
        prompt = {"prompt": text, "multi_modal_data": {"image": [FIRST, SECOND]}}
        assert bits(llm.generate(prompt, greedy())[0]) == bits(expected)
        for given, complaint in [
            (prompt | {"multi_modal_data": {"image": FIRST}}, "needs one for each"),
            (prompt | {"multi_modal_data": {"video": FIRST}}, "With images"),
        ]:
            with pytest.raises(OutsizeError, match=complaint):
                llm.generate(given)
        for messages, complaint in [
            ([asking(FIRST, role="system"), asking("Why?")], "role system"),
            ([asking(saved(FIRST)[:-400])], "Image 1 is cut short"),
            ([asking(*[FIRST] * 40)], "context holds"),
        ]:
            with pytest.raises(OutsizeError, match=complaint):
                llm.chat(messages)
        assert bits(llm.chat([asking(FIRST, SECOND, "Why?")], greedy())[0]) == bits(expected)
    with LLM(folder, max_image_tokens=6) as llm:
        (small,) = llm.chat([asking(FIRST, SECOND, "Why?")], greedy())
        assert len(small.prompt_token_ids) < len(expected.prompt_token_ids) - 20

    flags = [each for name in ("a.png", "b.png") for each in ("--image", tmp_path / name)]
    ran = call("run", folder, "Why?", *flags, "--max-tokens", 8)
    typed = f"/image {tmp_path}/a.png\n/image {tmp_path}/b.png\nWhy?\n".encode()
    assert ran.out == call("chat", folder, "--max-tokens", 8, stdin=typed).out
    assert f"Prompt: {len(expected.prompt_token_ids)} tokens" in ran.err
    assert ran.out.strip() == expected.outputs[0].text.strip()


@pytest.mark.thorough
def test_a_gguf_file_with_its_mmproj_and_a_packed_copy(call, tmp_path, monkeypatch):
    whole = vision.random_vlm("idefics3", text=gguf_files.SHAPE)
    monkeypatch.setattr(tiny, "SPECIAL", [*tiny.SPECIAL, "<image>"])
    monkeypatch.setattr(tiny, "TEMPLATE", vision.TEMPLATE.replace("IMAGE", "<image>"))
    path = gguf_files.write(
        gguf_files.small_model(max_position_embeddings=2048), tmp_path / "a.gguf"
    )
    eyes = mmproj_files.write(whole, tmp_path / "mmproj-a.gguf", "F16")

    def replies(model, **options):
        with LLM(model, **options) as llm:
            return list(
                map(bits, llm.chat([[asking(x)] for x in (THIRD, THIRD.rotate(90))], PARAMS))
            )

    first, second = expected = replies(path)
    assert first != second
    packed = tmp_path / "packed"
    assert not call("pack", path, "--out", packed).code
    assert replies(packed) == replies(path, mmproj=eyes.rename(tmp_path / "b.gguf")) == expected
    with pytest.raises(OutsizeError, match="not text"):
        replies(path)


@pytest.mark.thorough
def test_a_model_that_was_packed_without_its_tower_reads_text(made, call, tmp_path):
    packed = tmp_path / "packed"
    assert not call("pack", made("gemma3")[0], "--out", packed).code
    shutil.rmtree(packed / "tower")
    ran = call("run", packed, "Hi", "--max-tokens", 2)
    assert not ran.code
    assert "packed without its vision tower" in ran.err


@pytest.mark.thorough
@pytest.mark.parametrize("mode", ["pipeline", "tensor"])
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_ranks_give_the_same_bits(family, mode, made):
    folder, chats = made(family)[0], [CHAT, [asking(SECOND, "What?")], [asking("A text.")]]
    with LLM(folder) as llm:
        expected = list(map(bits, llm.chat(chats, PARAMS)))
    each = [(folder, {"parallel": mode}, chats)] * 2
    assert list(map(bits, ranked.succeed(replies_of_ranks, *each))) == expected


def test_a_plan_says_what_an_image_takes(made, call, tmp_path):
    (hardware := tmp_path / "hardware.toml").touch()
    planned = partial(call, "plan", made("gemma3")[0], "--hardware", hardware)
    assert re.search(r"1920 x 1080 +9 tokens, and [\d.]+ MiB of RAM", planned().out)


def test_a_model_with_no_tower_says_so(tiny_folder, call, tmp_path):
    FIRST.save(tmp_path / "a.png")
    assert "takes no images" in call("run", tiny_folder, "Hi", "--image", tmp_path / "a.png").err
    with pytest.raises(OutsizeError, match="Leave out --max-image-tokens"):
        LLM(tiny_folder, max_image_tokens=9)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("idefics3", "smolvlm"),
        ("gemma3", "gemma3"),
        ("qwen3_5", "qwen3_5_think"),
        thorough("gemma4", "gemma4"),
    ],
)
def test_real_templates(family, name, made):
    """A user's images are where the template puts them, and a tool's are shown somehow."""
    source = templates.trl_templates()[name]
    with closing(Engine.open(str(made(family)[0]), Options.parse())) as engine:
        tokens = engine.template.image_tokens
        template = ChatTemplate(engine.tokenizer, source, tokens)

    def prompt(messages):
        images = MessageImages(local=True)
        return template.prompt(images.in_messages(messages), images)

    messages = [CHAT[0], asking("I see.", role="assistant"), CHAT[2]]
    text = vision.tokenizer(family).apply_chat_template(
        messages, chat_template=source, tokenize=False, add_generation_prompt=True
    )
    expected = vision.model_inputs(family, text, [FIRST, SECOND, THIRD])["input_ids"]
    assert prompt(messages).tokens == expected[0].tolist()

    call = {"id": "a", "function": {"name": "look", "arguments": {}}}
    spelt = "".join(sorted(tokens.spellings))
    result = prompt(
        [
            asking(spelt),
            {"role": "assistant", "content": spelt, "tool_calls": [call]},
            asking("Taken. ", THIRD, spelt, role="tool") | {"tool_call_id": "a"},
        ]
    )
    ((image,), (token,)) = result.images, engine.tokenizer.ids_of([tokens.processor.token])
    assert result.tokens.count(token) == image.tokens
    assert result.tokens[image.start] == result.tokens[image.end - 1] == token
    assert len(re.findall(re.escape(spelt), result.text)) >= 3
