"""Images in the three chat protocols, through the real clients."""

import base64

import anthropic
import openai
import pytest
from support import vision
from support.clients import anthropic_client, openai_client
from support.images import asking, data_url, saved, their_inputs
from support.vision import picture

from benchmarks.server import Server

FAMILY = "qwen3_5"
FIRST, SECOND = picture(50, 37, 1), picture(21, 60, 2)
GREEDY = {"model": "eyes", "temperature": 0}
CALL = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("eyes")
    model = vision.tiny_vlm(folder, FAMILY)
    options = "--served-model-name=eyes", "--kv-cache=f32", "--request-memory=144MiB"
    with Server(folder, *options, "--cache-dir", tmp_path_factory.mktemp("cache")) as server:
        yield server, model
        assert "Traceback" not in server.log


def for_chat(image):
    return {
        "type": "image_url",
        "image_url": {"url": image if isinstance(image, str) else data_url(image)},
    }


def for_responses(image):
    return {"type": "input_image", "image_url": data_url(image), "detail": "auto"}


def for_messages(image):
    data = base64.b64encode(saved(image)).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def text(words, kind="text"):
    return {"type": kind, "text": words}


def replies(server, chat, items, messages):
    """Each protocol's text and count of prompt tokens, and then the two routes that only count."""
    client, claude = openai_client(server), anthropic_client(server)
    first = client.chat.completions.create(messages=chat, max_tokens=8, **GREEDY)
    second = client.responses.create(input=items, max_output_tokens=8, **GREEDY)
    asked = {"model": "eyes", "messages": messages}
    with claude.messages.stream(max_tokens=8, extra_body={"temperature": 0}, **asked) as stream:
        third = stream.get_final_message()
    texts = first.choices[0].message.content, second.output_text, third.content[0].text
    counts = [first.usage.prompt_tokens, second.usage.input_tokens]
    counts.append(third.usage.input_tokens + third.usage.cache_read_input_tokens)
    counts.append(claude.messages.count_tokens(**asked).input_tokens)
    counts.append(server.http.post("/tokenize", json={"messages": chat}).json()["count"])
    return set(texts), set(counts)


def test_a_users_images(served):
    server, model = served
    inputs = their_inputs(FAMILY, [asking("This: ", FIRST, SECOND, "Why?")])
    made = model.generate(**inputs, max_new_tokens=8, do_sample=False)[0, -8:]
    expected = vision.tokenizer(FAMILY).decode(made, skip_special_tokens=True)

    def message(part, kind="text"):
        parts = [text("This: ", kind), part(FIRST), part(SECOND), text("Why?", kind)]
        return [{"role": "user", "content": parts}]

    before = server.metrics().get("images_total:computed", 0)
    chats = message(for_chat), message(for_responses, "input_text"), message(for_messages)
    assert replies(server, *chats) == ({expected}, {inputs["input_ids"].numel()})
    assert server.metrics()["images_total:computed"] == before + 2


def test_a_tools_image(served):
    server, _ = served
    question = {"role": "user", "content": "Look."}

    def ask(image):
        chat = [question, {"role": "assistant", "tool_calls": [CALL]}]
        chat.append(
            {"role": "tool", "tool_call_id": "a", "content": [text("Seen"), for_chat(image)]}
        )
        output = [text("Seen", "input_text"), for_responses(image)]
        items = [question, {"type": "function_call", "call_id": "a", **CALL["function"]}]
        items.append({"type": "function_call_output", "call_id": "a", "output": output})
        use = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "a"}
        result["content"] = [text("Seen"), for_messages(image)]
        messages = [question, {"role": "assistant", "content": [use]}]
        return replies(server, chat, items, [*messages, {"role": "user", "content": [result]}])

    before = server.metrics().get("images_total:computed", 0)
    (texts, (small,)), (_, (large,)) = ask(picture(16, 16)), ask(picture(48, 48))
    assert (len(texts), large - small) == (1, 6 * 6 - 2 * 2)
    assert server.metrics()["images_total:computed"] == before + 2


def test_refusals(served, tmp_path):
    server, _ = served
    client, claude = openai_client(server), anthropic_client(server)
    FIRST.save(path := tmp_path / "a.png")
    cut = data_url(picture(40, 40, 7))[:-400]
    asked = server.metrics().get("images_total:computed")
    for given, complaint in [
        (f"{server.url}/health", "no address or path is opened"),
        (str(path), "no address or path is opened"),
        (path.as_uri(), "no address or path is opened"),
        (cut, "cut short"),
        ("data:text/plain;base64,aGk=", "is not one of"),
        (data_url(picture(900, 2)), "200"),
    ]:
        messages = [{"role": "user", "content": [for_chat(given)]}]
        with pytest.raises(openai.BadRequestError, match=complaint):
            client.chat.completions.create(messages=messages, stream=True, **GREEDY)
    stored = {"type": "input_image", "file_id": "file-1", "detail": "auto"}
    with pytest.raises(openai.BadRequestError, match="not inline"):
        client.responses.create(input=[{"role": "user", "content": [stored]}], **GREEDY)
    linked = {"type": "image", "source": {"type": "url", "url": f"{server.url}/health"}}
    for content, complaint in ([linked], "not inline"), ([for_messages(FIRST)] * 257, "256 images"):
        with pytest.raises(anthropic.BadRequestError, match=complaint):
            claude.messages.count_tokens(
                model="eyes", messages=[{"role": "user", "content": content}]
            )
    assert server.metrics().get("images_total:computed") == asked


def test_a_body_may_grow_with_the_memory_for_requests(served):
    server, _ = served
    client = openai_client(server)

    def ask(side):
        url = (
            "data:image/bmp;base64,"
            + base64.b64encode(saved(FIRST.resize((side, side)), "BMP")).decode()
        )
        messages = [{"role": "user", "content": [for_chat(url)]}]
        return client.chat.completions.create(messages=messages, max_tokens=1, **GREEDY)

    assert ask(1600).usage.completion_tokens == 1  # Of 9.8 MiB.
    reply = server.http.post("/v1/chat/completions", content=bytes(13 << 20))
    assert (reply.status_code, "--request-memory" in reply.text) == (413, True)
