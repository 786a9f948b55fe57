"""Tiny models that call tools, at random or by a script, and things for them to call."""

import json
import random
import sqlite3
from functools import cache

from outsize.engine import sampler
from outsize.runtime.backends import Distribution
from support import templates, tiny

PROMPTS = [{"prompt": [{"role": "user", "content": text}]} for text in ("a", "bcd", "efghi")]
STEPS = {
    "batch_size": 2,
    "num_generations": 3,
    "max_completion_length": 150,
    "max_steps": 2,
    "lr": 1e-3,
}
_CALLS = 120
_NEXT_TOKEN = sampler.next_token


def written(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def save_caller(folder, family="llama", **config):
    """A third of its tokens are whole calls of `double`, and a fifth end a turn."""
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([written("double", n=n) for n in range(_CALLS)])
    tokenizer.chat_template = templates.HERMES
    config |= {"vocab_size": len(tokenizer), "max_position_embeddings": 1024}
    model = tiny.random_model(family, **config)
    model.generation_config.eos_token_id = [tiny.END_OF_TURN, *range(100, 180)]  # Not ASCII.
    tiny.save(model, folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def script(monkeypatch, tokenizer, replies):
    """Makes the model write `replies(index, turn)`, and then end its turn."""

    @cache
    def reply(index, prompt):
        """Letter by letter, so that no added token spells it."""
        text = replies(index, tokenizer.decode(prompt).count("assistant: ") - 1)
        return [*(tokenizer.encode(letter)[1] for letter in text), tiny.END_OF_TURN]

    def next_token(cpu, seq, row):
        tokens = reply(seq.output.index, tuple(seq.request.result.prompt_token_ids))
        logits = row.logits.clone()
        logits[tokens[len(seq.output.token_ids)]] += 1000
        return _NEXT_TOKEN(cpu, seq, Distribution(logits, row.logprobs))

    monkeypatch.setattr(sampler, "next_token", next_token)


def double(n: int):
    """Doubles.

    Args:
        n: It.
    """
    return 2 * n


class Tally:
    """An environment in TRL's form. SQLite refuses any thread but the one that connected."""

    def __init__(self):
        self._store = sqlite3.connect(":memory:")
        self._store.execute("create table numbers (n)")

    def reset(self, **row):
        self._store.execute("delete from numbers")
        self.row, self.start = row, random.randrange(3)
        return f" from {self.start}"

    def double(self, n: int):
        """Doubles.

        Args:
            n: It.
        """
        self._store.execute("insert into numbers values (?)", [2 * n])
        return self.get_reward()

    def get_reward(self):
        return self.start + self._store.execute("select total(n) from numbers").fetchone()[0]


class FailingTally(Tally):
    def reset(self, prompt):
        if prompt[0]["content"] == "bcd":
            raise OSError("No sandbox.")
        return super().reset()
