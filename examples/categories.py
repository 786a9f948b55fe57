"""Teaches a model to pick a kind of thing out of a list, from rewards alone.

    python examples/categories.py tuned

It takes a few minutes on two cores, and prints the score on held-out prompts before and after.
"""

import argparse
import random
import re
from statistics import fmean

import outsize

WORDS = {
    "animal": "dog cat horse tiger rabbit sheep monkey wolf lion mouse bear elephant",
    "colour": "red blue green yellow purple black white pink brown grey",
    "fruit": "apple banana cherry lemon mango peach pear grape melon plum",
    "country": "France Spain Japan Brazil Egypt Canada India Italy China Mexico",
    "vehicle": "car bus truck train boat bicycle plane ship taxi tractor",
}
KNOWN = set(" ".join(WORDS.values()).lower().split())
LONGEST_REPLY = 8


def questions(count):
    """No two are the same."""
    rng, rows = random.Random(0), {}
    while len(rows) < count:
        chosen = {kind: rng.choice(words.split()) for kind, words in WORDS.items()}
        kind, listed = rng.choice(list(chosen)), rng.sample(list(chosen.values()), len(chosen))
        text = f"Pick the {kind}: {', '.join(listed)}"
        rows[text] = {"prompt": [{"role": "user", "content": text}], "answer": chosen[kind]}
    return list(rows.values())


def correct(completions, answer, **_):
    """The reply must name the right word, and none of the others."""
    named = (set(re.findall(r"\w+", each[0]["content"].lower())) & KNOWN for each in completions)
    return [float(words == {own.lower()}) for words, own in zip(named, answer, strict=True)]


def score(model, rows):
    params = outsize.SamplingParams(temperature=0, max_tokens=LONGEST_REPLY)
    with outsize.LLM(model) as llm:
        results = llm.chat([row["prompt"] for row in rows], params)
    replies = [[{"content": result.outputs[0].text}] for result in results]
    return fmean(correct(replies, [row["answer"] for row in rows]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seed", type=int, default=0)
    arguments, rows = parser.parse_args(), questions(2200)
    held_out, training = rows[:200], rows[200:]
    print(f"Before: {score(arguments.model, held_out):.1%}", flush=True)
    outsize.rl(
        arguments.model,
        training,
        correct,
        arguments.out,
        max_completion_length=LONGEST_REPLY,
        max_steps=50,
        lr=3e-5,
        seed=arguments.seed,
    )
    print(f"After: {score(arguments.out, held_out):.1%}")


if __name__ == "__main__":
    main()
