"""OpenAI's SDK against a real server process."""

import json

import jsonschema
import openai
import pytest
from support.driving import greedy
from support.requests import FUNCTIONS, HELLO, SCHEMA, TOOLS

from outsize import LLM, SamplingParams


@pytest.fixture
def chat(client):
    """Asks whole and streamed, and checks that the SDK puts the same reply together."""

    def ask(messages=HELLO, **fields):
        fields = {"model": "tiny", "messages": messages, "seed": 0, "max_tokens": 400} | fields
        whole = client.chat.completions.create(**fields)
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in client.chat.completions.create(**fields, stream=True):
            state.handle_chunk(chunk)
        streamed = state.current_completion_snapshot
        assert list(map(essence, streamed.choices)) == list(map(essence, whole.choices))
        for choice in streamed.choices:
            calls = choice.message.tool_calls or []
            assert len({call.id for call in calls}) == len(calls)
        return whole

    return ask


def essence(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    scores = choice.logprobs and choice.logprobs.content
    reasoning = getattr(message, "reasoning", None)
    return message.content or "", reasoning, calls, choice.finish_reason, scores


def token_id(server, text):
    body = {"prompt": text, "add_special_tokens": False}
    (token,) = server.http.post("/tokenize", json=body).json()["tokens"]
    return str(token)


def test_chat_is_what_python_gives(chat, folder):
    shared = {"n": 2, "seed": 5, "temperature": 0.7, "top_p": 0.9, "stop": ["e"]}
    shared |= {"frequency_penalty": 0.5, "presence_penalty": 0.3}
    extra = {"top_k": 40, "min_p": 0.01, "repetition_penalty": 1.1, "min_tokens": 5}
    extra |= {"allowed_token_ids": list(range(200)), "bad_words": ["x", "Ab"]}
    reply = chat(
        [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}],
        **shared,
        extra_body=extra,
        logit_bias={"40": 2},
        max_completion_tokens=20,
        logprobs=True,
        top_logprobs=2,
    )
    params = SamplingParams(**shared, **extra, logit_bias={40: 2}, max_tokens=20, logprobs=2)
    with LLM(folder, kv_cache="f32") as llm:
        (expected,) = llm.chat(HELLO, params)
    for choice, output in zip(reply.choices, expected.outputs, strict=True):
        assert (choice.message.content, choice.finish_reason) == (output.text, output.finish_reason)
        scores = [
            step[token] for step, token in zip(output.logprobs, output.token_ids, strict=True)
        ]
        assert [(s.logprob, bytes(s.bytes)) for s in choice.logprobs.content] == [
            (s.logprob, s.bytes) for s in scores
        ]
        assert {len(score.top_logprobs) for score in choice.logprobs.content} == {2}
    assert reply.usage.prompt_tokens == len(expected.prompt_token_ids)
    assert reply.usage.completion_tokens == sum(len(o.token_ids) for o in expected.outputs)


@pytest.mark.parametrize("include_usage", [False, True])
def test_usage_comes_last_and_only_if_asked(client, include_usage):
    options = {"stream": True, "stream_options": {"include_usage": include_usage}}
    *rest, last = client.chat.completions.create(
        model="tiny", messages=HELLO, max_tokens=3, **options
    )
    assert all(chunk.usage is None and chunk.choices for chunk in rest)
    assert (last.usage is not None, last.choices == []) == (include_usage, include_usage)


def test_an_adapter_is_chosen_by_model(client, folder):
    assert [model.id for model in client.models.list()] == ["tiny", "tuned"]
    assert client.models.retrieve("tuned").parent == "tiny"
    with LLM(folder, lora=folder / "adapters", kv_cache="f32") as llm:
        expected = llm.generate(["Hi", "Hi"], greedy(16), adapter=[None, "tuned"])
    replies = [
        client.completions.create(model=m, prompt="Hi", temperature=0) for m in ("tiny", "tuned")
    ]
    assert [r.choices[0].text for r in replies] == [r.outputs[0].text for r in expected]
    assert replies[0].choices[0].text != replies[1].choices[0].text
    with pytest.raises(openai.NotFoundError, match="There is no model"):
        client.completions.create(model=str(folder / "adapters/tuned"), prompt="Hi")


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_scores_the_prompt(client, server, max_tokens):
    def scored(prompt, **fields):
        fields |= {"echo": True, "logprobs": 1, "temperature": 0, "max_tokens": max_tokens}
        return client.completions.create(model="tiny", prompt=prompt, **fields)

    texts = ["a語b", "Hello"]
    tokens = [server.http.post("/tokenize", json={"prompt": t}).json()["tokens"] for t in texts]
    assert server.http.post("/detokenize", json={"tokens": tokens[0]}).json()["prompt"] == "<s>a語b"
    choices = scored(texts, n=2).choices
    assert [choice.index for choice in choices] == [0, 1, 2, 3]
    assert choices[2].text.startswith("Hello")
    for choice, ids in zip(choices[::2], tokens, strict=True):
        scores = choice.logprobs
        assert len(scores.tokens) == len(scores.token_logprobs) == len(ids) + max_tokens
        assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
        assert all(score < 0 for score in scores.token_logprobs[1:])
        assert scored(ids).choices[0].logprobs.token_logprobs == scores.token_logprobs
    offsets = choices[2].logprobs.text_offset
    assert [choices[2].text[offset] for offset in offsets[1:6]] == list("Hello")
    assert scored(tokens).choices[1].logprobs.tokens == choices[3].logprobs.tokens
    assert (
        "".join(chunk.choices[0].text for chunk in scored("Hello", stream=True)) == choices[2].text
    )


@pytest.mark.thorough
def test_every_tool_choice(chat, server):
    def names(**fields):
        called = []
        for choice in chat(tools=TOOLS, n=8, temperature=2, **fields).choices:
            calls = choice.message.tool_calls or []
            if calls and choice.finish_reason != "length":
                assert choice.finish_reason == "tool_calls"
                for call in calls:
                    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)
            called.append(tuple(call.function.name for call in calls))
        return set(called)

    eager = {"logit_bias": {token_id(server, "<tool_call>"): 100}}
    only_visit = {"type": "function", "function": {"name": "visit"}}
    allowed = {
        "type": "allowed_tools",
        "allowed_tools": {"mode": "required", "tools": [only_visit]},
    }
    assert names(tool_choice="none", max_tokens=5, **eager) == {()}
    for name in "weather", "visit":
        biases = eager["logit_bias"] | {token_id(server, name[0]): 100}
        assert names(tool_choice="auto", parallel_tool_calls=False, logit_bias=biases) == {(name,)}
    assert names(max_tokens=5, logit_bias={token_id(server, "<tool_call>"): -100}) == {()}
    assert names(tool_choice=only_visit) == {("visit",)}
    assert {name for called in names(tool_choice=allowed) for name in called} == {"visit"}
    assert {min(len(called), 2) for called in names(tool_choice="required")} == {1, 2}


def test_calls_go_back_as_history(chat, server):
    message = (
        chat(tools=TOOLS, tool_choice="required", parallel_tool_calls=False).choices[0].message
    )
    assert message.content is None
    (call,) = message.tool_calls
    history = [
        *HELLO,
        message.model_dump(),
        {"role": "tool", "tool_call_id": call.id, "content": "9"},
    ]
    tokens = server.http.post("/tokenize", json={"messages": history, "tools": TOOLS}).json()[
        "tokens"
    ]
    prompt = server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    assert json.dumps(json.loads(call.function.arguments), ensure_ascii=False) in prompt
    assert "None" not in prompt
    assert chat(history, tools=TOOLS, max_tokens=1).usage.prompt_tokens == len(tokens)


def test_structured_output_and_reasoning(chat):
    format = {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA}}
    thinking = {"reasoning_effort": "high", "response_format": format}
    (choice,) = chat(**thinking, extra_body={"thinking_token_budget": 9}).choices
    jsonschema.validate(json.loads(choice.message.content), SCHEMA)
    assert choice.message.reasoning == choice.message.reasoning_content != ""
    (cut,) = chat(**thinking, max_tokens=5).choices
    assert (cut.message.content, cut.finish_reason) == ("", "length")
    assert choice.message.reasoning.startswith(cut.message.reasoning)
    assert chat(response_format={"type": "json_object"}).choices[0].message.content.startswith("{")
    picked = chat(extra_body={"structured_outputs": {"choice": ["yes", "no"]}})
    assert picked.choices[0].message.content in ("yes", "no")


def test_responses(client, chat):
    def respond(**fields):
        fields = {"model": "tiny", "extra_body": {"seed": 0}, "max_output_tokens": 400} | fields
        with client.responses.stream(**fields) as stream:
            events = list(stream)
        assert [event.sequence_number for event in events] == list(range(len(events)))
        whole = client.responses.create(**fields)
        deltas = "".join(event.delta for event in events if event.type.endswith(".delta"))
        assert deltas == "".join(
            item.arguments if item.type == "function_call" else item.content[0].text
            for item in whole.output
        )
        assert events[-1].response.status == whole.status
        return whole

    plain = respond(input="Hello", instructions="Be brief", max_output_tokens=9)
    expected = chat([{"role": "system", "content": "Be brief"}, *HELLO], max_tokens=9)
    assert (plain.output_text, plain.status) == (expected.choices[0].message.content, "incomplete")

    tools = [{"type": "function", **function} for function in FUNCTIONS]
    forced = {"tools": tools, "tool_choice": {"type": "function", "name": "visit"}}
    called = respond(input=HELLO, reasoning={"effort": "minimal"}, **forced)
    assert [item.type for item in called.output] == ["reasoning", "function_call"]
    assert 0 < called.usage.output_tokens_details.reasoning_tokens < called.usage.output_tokens
    jsonschema.validate(json.loads(called.output[1].arguments), SCHEMA)

    result = {"type": "function_call_output", "call_id": called.output[1].call_id, "output": "9"}
    format = {"format": {"type": "json_schema", "name": "trip", "schema": SCHEMA}}
    final = respond(input=[*HELLO, *called.output, result], text=format)
    jsonschema.validate(json.loads(final.output_text), SCHEMA)

    stored = {"input": [result], "text": format, "previous_response_id": called.id}
    assert respond(**stored).output_text == final.output_text


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "cat.png"}}]}]


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"messages": IMAGE}, r"not text \(image_url\)"),
        ({"messages": []}, "at least one message"),
        ({"messages": [{"role": "user", "content": "x" * 30_000}]}, "30022 tokens.*holds 30000"),
        (
            {"messages": [{"role": "user", "content": "x" * 5_000_000}]},
            "maximum context length is 30000 tokens",
        ),
        ({"messages": HELLO * 9000}, "at most 8192"),
        ({"n": 128, "max_tokens": 20_000}, "over the limit of 36 MiB"),
        ({"n": 128, "max_tokens": 999, "logprobs": True, "top_logprobs": 20}, "--request-memory"),
        ({"logit_bias": {"word": 1}}, "no token id"),
        ({"logit_bias": {"275": 1}}, "from 0 to 274"),
        ({"n": 129}, "n: .* 128"),
        ({"temperature": "hot"}, "temperature: "),
        ({"top_logprobs": 3}, "needs logprobs"),
        ({"modalities": ["audio"]}, "modalities is not supported"),
        ({"web_search_options": {}}, "web_search_options is not supported"),
        ({"extra_body": {"chat_template": "Hi"}}, "chat_template is not supported"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "'x'"),
        ({"tools": TOOLS * 2}, "its own name"),
        ({"response_format": {"type": "json_schema"}}, "needs a schema"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_refusals_come_before_any_stream(client, fields, complaint):
    with pytest.raises(openai.BadRequestError, match=complaint):
        client.chat.completions.create(**{"model": "tiny", "messages": HELLO} | fields, stream=True)
