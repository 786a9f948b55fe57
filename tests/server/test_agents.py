"""Coding agents' conversations, on TRL's copies of real templates. `pytest -s` shows the reuse."""

import json
import random
import re
import sys
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import pytest
from support import agents, tiny
from support.agents import PATCH, ClaudeCode, Codex
from support.clients import anthropic_client, openai_client
from support.requests import HELLO

from benchmarks.server import Server
from benchmarks.soak import spoil

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
RECURRENT = "qwen3_5_think", "qwen3_6"  # As their models are, which can reuse only snapshots.
OTHERS = "qwen3", "qwen3_6", "qwen3_coder", "qwen2_5", "glm4moe", "gptoss", "llama3_1"
# The model says what the test has left beside it, and leaves the prompt that it was given.
RECITING = """
import json, pathlib, sys
from outsize.cli.app import main
from outsize.engine import sampler

def recite(cpu, choice, row):
    folder, place = pathlib.Path(sys.argv[2]).parent, len(choice.output.token_ids)
    if not place:
        (folder / "prompt.json").write_text(json.dumps(choice.tokens))
    return json.loads((folder / "reply.json").read_text())[place]

sampler.next_token = recite
main()
"""


class Actor:
    """A server whose model writes each step as its template does."""

    def __init__(self, name, folder):
        self.name, self._folder, self._tokenizer = name, folder, tiny.tokenizer()
        self._tokenizer.chat_template = source = (TEMPLATES / f"{name}.jinja").read_text()
        special = {"<|constrain|>", *re.findall(r"<\|\w+\|>", source)}
        self._tokenizer.add_tokens(sorted(special), special_tokens=True)
        self._tokenizer.add_tokens(sorted({*re.findall(r"</?(?:think|tool_call)>", source)}))
        vocabulary = self._tokenizer.get_vocab()
        ends = [vocabulary.get(end, tiny.EOS) for end in ("</s>", "<|im_end|>", "<|eot_id|>")]
        shape = {"num_hidden_layers": 2, "num_attention_heads": 1, "num_key_value_heads": 1}
        shape |= {"vocab_size": len(vocabulary), "max_position_embeddings": 30_000}
        family = "qwen3_5_text" if name in RECURRENT else "llama"
        model = tiny.save(tiny.random_model(family, eos_token_id=ends, **shape), folder / "model")
        self._tokenizer.save_pretrained(model)
        options = "--served-model-name=tiny", "--no-prompt-cache", "--cache-dir", folder / "cache"
        self.server = Server(model, *options, command=[sys.executable, "-c", RECITING])

    @property
    def prompt(self):
        return self._tokenizer.decode(json.loads((self._folder / "prompt.json").read_text()))

    def will_say(self, tokens):
        (self._folder / "reply.json").write_text(json.dumps(tokens))

    def replay(self, agent):
        """Gives the least share of a prompt that the next one reuses."""
        usages = []
        for step in agent.steps:
            self.will_say(self._reply(step))
            usages.append(agent.take(step))
        shares = [min(1, after.cached / before.prompt) for before, after in pairwise(usages)]
        print(f"\n{self.name}, {type(agent).__name__}:", *(f"{share:.1%}" for share in shares))
        return min(shares)

    def _reply(self, step):
        turn = {"role": "assistant", "content": step.text}
        turn |= dict.fromkeys(("reasoning_content", "thinking"), step.reasoning)
        if step.call:
            function = dict(zip(("name", "arguments"), step.call, strict=True))
            turn["tool_calls"] = [{"type": "function", "function": function}]
        render = self._tokenizer.apply_chat_template
        prompt = render(HELLO, add_generation_prompt=True, tokenize=False)
        whole = render([*HELLO, turn], tokenize=False)
        assert whole.startswith(prompt)
        return [*self._tokenizer.encode(whole[len(prompt) :], add_special_tokens=False), tiny.EOS]


@pytest.fixture(
    scope="module",
    params=["qwen3_5_think", *(pytest.param(name, marks=pytest.mark.thorough) for name in OTHERS)],
)
def actor(request, tmp_path_factory):
    actor = Actor(request.param, tmp_path_factory.mktemp("agents"))
    with actor.server:
        yield actor
    assert "Traceback" not in actor.server.log


def test_codex(actor):
    codex = Codex(openai_client(actor.server))
    assert actor.replay(codex) >= 0.9
    _, patch, _, find, search, bug = codex.calls
    assert patch == {"type": "custom_tool_call", "name": "apply_patch", "input": PATCH}
    assert [(c["namespace"], c["name"], json.loads(c["arguments"])) for c in (find, bug)] == [
        ("mcp__docs", "find", {"words": "print"}),
        ("mcp__bugs", "open", {"title": "Plot"}),
    ]
    assert (search["type"], search["arguments"]) == ("tool_search_call", {"query": "bugs"})
    for text in "answers short", "[image left out", "lark grammar", "Of mcp__bugs", "approval":
        assert text in actor.prompt
    assert "web_search" not in actor.prompt
    assert actor.server.log.count("'web_search' is left out") == 1


def test_claude_code(actor):
    claude = ClaudeCode(anthropic_client(actor.server))
    assert actor.replay(claude) >= 0.9
    assert claude.calls == [step.call for step in claude.steps if step.call]
    prompt = actor.prompt
    assert prompt.index("Does mcp__bugs__open") > prompt.index("File a bug.")
    assert ("[image left out" in prompt, "billing" in prompt) == (True, False)
    if actor.name in (*RECURRENT, "qwen3"):
        assert "Find a tool." in prompt  # Reasoning that the client was never shown.
    assert "'web_search_20250305' is left out" in actor.server.log


def test_a_snapshot_outlives_the_reasoning_that_a_later_turn_drops(actor):
    """Wherever in a page the prompt ends."""
    actor.will_say([tiny.EOS])
    for length in range(16):
        first = [{"role": "user", "content": f"{length:x}" * (400 + length)}]
        later = [*first, {"role": "assistant", "content": "Yes."}, *HELLO]
        before, after = (
            actor.server.http.post("/v1/chat/completions", json={"messages": turns}).json()["usage"]
            for turns in (first, later)
        )
        assert after["prompt_tokens_details"]["cached_tokens"] >= 0.9 * before["prompt_tokens"]


@pytest.mark.thorough
def test_no_value_anywhere_in_an_agents_request_gives_a_500(server, monkeypatch):
    monkeypatch.setattr(agents, "GUIDE", "Be careful.")
    found = {"type": "tool_search_output", "call_id": "c", "tools": Codex(None).body()["tools"]}
    patch = {"type": "custom_tool_call", "call_id": "c", "name": "a", "namespace": "b", "input": ""}
    codex = Codex(None).body() | {"max_output_tokens": 1}
    codex["input"] += [patch, found, found | {"type": "additional_tools"}]
    parts = [{"type": "tool_reference", "tool_name": "Read"}, {"type": "image"}]
    blocks = [{"type": "tool_result", "content": parts}, {"type": "text", "text": "a"}]
    thought = {"type": "thinking", "thinking": "", "signature": "outsize:YQ=="}
    turns = [*HELLO, {"role": "assistant", "content": [thought]}]
    claude = ClaudeCode(None).body() | {"max_tokens": 1}
    claude["messages"] = [*turns, {"role": "user", "content": blocks}]
    for path, body, weighty in (
        ("/v1/responses", codex, ("input", "tools")),
        ("/v1/messages", claude, ("messages", "tools")),
    ):
        statuses = set()
        for seed in range(1500):
            rng = random.Random(seed)
            name = rng.choice([*body, *weighty * 9])
            spoilt = json.dumps(body | {name: spoil(body[name], rng)})
            statuses.add(server.http.post(path, content=spoilt).status_code)
        assert statuses - {404} == {200, 400}
