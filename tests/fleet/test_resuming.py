"""A reply that moves to another replica, after any of its pieces, has the very same bytes."""

import asyncio
import copy
import json
import re
from contextlib import ExitStack, aclosing
from unittest import mock

import pytest
from support import templates, tiny

from outsize.fleet import relay
from outsize.fleet.messages import Call
from outsize.fleet.relay import Relay
from outsize.options.serving import ServerOptions
from outsize.server import serving
from outsize.server.app import build_app
from outsize.server.lineup import entries_of, lineup

CHAT = {"messages": [{"role": "user", "content": "one"}], "stream": True}
SCHEMA = {"type": "object", "properties": {"x": {"type": "boolean"}}, "required": ["x"]}
SCHEMA |= {"additionalProperties": False}
TOOL = {"name": "f", "parameters": SCHEMA, "strict": True}
LENGTH = {"max_tokens": 12, "temperature": 1}
CALLS = {
    "choices": ("/v1/chat/completions", CHAT | LENGTH | {"n": 3, "logprobs": True, "stop": ["a"]}),
    "call": (
        "/v1/chat/completions",
        CHAT | {"tools": [{"function": TOOL}], "tool_choice": "required", "max_tokens": 60},
    ),
    "echo": (
        "/v1/completions",
        LENGTH | {"prompt": ["ab", "cd"], "n": 2, "echo": True, "logprobs": 2, "stream": True},
    ),
    "scores only": (
        "/v1/completions",
        {"prompt": ["ab", "cd"], "max_tokens": 0, "echo": True, "logprobs": 0, "stream": True},
    ),
    "whole": ("/v1/completions", LENGTH | {"prompt": "a", "logprobs": 1}),
    "whole echo": ("/v1/completions", LENGTH | {"prompt": "ab", "logprobs": 1, "echo": True}),
    "messages": ("/v1/messages", CHAT | LENGTH),
    "responses": ("/v1/responses", {"input": "a", "max_output_tokens": 16, "stream": True}),
    "ollama": ("/api/chat", CHAT | {"logprobs": True, "options": {"num_predict": 12}}),
}


@pytest.fixture
def open_replica(save, monkeypatch):
    folder = save(tiny.random_model(max_position_embeddings=2000))
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"], special_tokens=True)
    tokenizer.chat_template = templates.HERMES
    tokenizer.save_pretrained(folder)
    monkeypatch.setattr(relay, "REPORT_SECONDS", 0)
    for name in "share_one_heap", "sys", "gc":  # They are for a whole process.
        monkeypatch.setattr(serving, name, mock.Mock())
    with ExitStack() as stack:

        def start(**options):
            settings = ServerOptions(no_prompt_cache=True, **options)
            models = lineup(entries_of([str(folder)], settings), settings)
            routes = serving.open_models(stack, models, settings, str(folder))
            routes.worker.start()
            stack.callback(routes.worker.stop)
            return build_app(routes, None, ()), routes.budget

        yield start


async def answer(replica, call, pieces=10**6):
    """As an ingress, it takes so many pieces. Gives their body, or None for a refusal."""

    async def at_once(handle):
        pass

    body, own = b"", Relay(copy.deepcopy(call), at_once)
    settle = own._settle
    own._settle = lambda *given: len(taken) < pieces and (settle(*given), taken.append(given))
    taken = []
    async with aclosing(own.run(*replica)) as results:
        async for piece in results:
            if piece.is_last and len(taken) == pieces:
                break
            if piece.status >= 400:
                return None
            body += piece.body
            if piece.deltas is not None:
                call.deltas = [*(call.deltas or ()), *piece.deltas]
                call.cached_tokens = piece.cached_tokens
    return body


def comparable(body):
    """Without times and cache hits. Choices may take their turns in another order."""
    text = re.sub(
        r'"(created_at|\w+_duration|cache\w*_tokens|input_tokens)":[^,}]+', "", body.decode()
    )
    lines = re.sub(r'("message_start".*"output_tokens":)\d+', r"\1", text).splitlines()
    return sorted(lines, key=lambda line: re.findall(r'"choices":\[\{"index":(\d+)', line))


@pytest.mark.parametrize("name", CALLS)
def test_it_may_move_after_any_delta(name, open_replica):
    (path, body), replica = CALLS[name], open_replica()
    first = Call("POST", path, json.dumps(body).encode())

    async def check():
        expected = await answer(replica, whole := copy.deepcopy(first))
        assert expected
        assert (whole.deltas is None) == (name == "whole echo")
        for cut in range(1, len(whole.deltas or [0]) + 1, 1 + 3 * (name in ("call", "echo"))):
            call = copy.deepcopy(first)
            moved = await answer(replica, call, cut) + await answer(replica, call)
            assert comparable(moved) == comparable(expected), cut
        if name != "scores only":  # Another arrival gets another seed.
            assert await answer(replica, Call("POST", path, first.body)) != expected

    asyncio.run(check())


def test_what_was_said_stands_under_other_arithmetic_but_not_in_a_shorter_context(open_replica):
    body = {"prompt": "a", "max_tokens": 40, "stream": True, "ignore_eos": True, "logprobs": 0}
    call = Call("POST", "/v1/completions", json.dumps(body).encode())
    asyncio.run(answer(open_replica(), call, 21))
    said = [token for delta in call.deltas for token in delta.tokens]
    assert asyncio.run(answer(open_replica(max_model_len=16), copy.deepcopy(call))) is None
    rest = asyncio.run(answer(open_replica(weights="q4"), call))
    assert len(said) == rest.count(b'"token_logprobs"') == 20
