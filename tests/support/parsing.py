"""Reads replies as the server does, and asks their grammar about them."""

import json
import random

from outsize.engine.constraint import Constraint, Vocabulary
from outsize.text.calls.grammar import call_grammar
from outsize.text.harmony import grammar as harmony
from outsize.text.harmony.parts import HarmonyParser
from outsize.text.parts import MarkerParser
from support import tiny


def split(calls, text, thinking):
    """The parts, which must be the same whole, letter by letter, and cut at random."""
    cuts = sorted(random.Random(0).sample(range(len(text)), len(text) // 6))
    results = []
    for pieces in [text], text, map(text.__getitem__, map(slice, [0, *cuts], [*cuts, None])):
        splitter = (HarmonyParser if thinking.has_channels else MarkerParser)(thinking, calls)
        *early, final = list(pieces) or [""]
        joined = []
        for kind, more in [p for e in early for p in splitter.add(e)] + splitter.add(final, True):
            continues = joined and joined[-1][0] == kind != "call"
            joined.append((kind, joined.pop()[1] + more if continues else more))
        results.append(joined)
    assert results[1:] == results[:1] * 2, text
    return results[0]


def message(calls, text, thinking):
    """The reasoning, the text, and each call's name and arguments."""
    parts = split(calls, text, thinking)
    said = {kind: [own for each, own in parts if each == kind] for kind, _ in parts}
    called = zip(said.get("call", ()), map(json.loads, said.get("arguments", ())), strict=True)
    return "".join(said.get("reasoning", "")), "".join(said.get("text", "")), list(called)


def vocabulary_of(tokenizer):
    return Vocabulary(tokenizer, len(tokenizer.backend), [tiny.EOS])


def allows(vocabulary, calls, text, thinking):
    """Whether the model may write just this."""
    if thinking.has_channels:
        grammar = harmony.call_grammar(calls)
    elif not (grammar := call_grammar(calls, thinking.markers)):
        return True
    matcher = Constraint.of(vocabulary, grammar, thinking, None).matcher
    tokens = vocabulary.tokenizer.encode(text, add_special_tokens=False)
    return all(map(matcher.consume_token, tokens)) and (
        matcher.is_stopped() or matcher.is_accepting()
    )
