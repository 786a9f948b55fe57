"""Teaches a model to look a guest's room up with a tool, and to answer from the result.

    python examples/agent.py tuned

It takes a few minutes on two cores, and prints the score on held-out guests before and after.
The prompt has one worked example. There is no supervised training: the rest comes from rewards.
"""

import argparse
import json
import random
import re
from pathlib import Path

import outsize

GUESTS = """Alice Pedro Nina Omar Grace Ivan Maria Hugo Laura Felix Sara David Emma Lucas Olivia
Noah Julia Marco Clara Henry Anna Oscar Elena Victor Rosa Simon Diana Peter Irene Samuel Paula Adam
Sofia Daniel Vera Martin Helen Jacob Carmen Louis Ruth Arthur Eva George Lily Carlos Judith Frank
Amy Walter Hannah Leo Monica Kevin Rachel Bruno Susan Edgar Nora Philip Karen Ahmed Yuki Priya Chen
Fatima Boris Ingrid Diego Leila Stefan Mei Tariq Olga Rafael Zoe Kofi Greta Anton Maya""".split()  # noqa: SIM905
HELD_OUT = 20  # Of the guests.
QUESTIONS = [
    "Where is {}?",
    "Which room is {} in?",
    "I have a parcel for {}. Which room?",
    "I am looking for {}.",
    "Where can I find {}?",
]
# No prompt hints at a guest's room, so only the tool can tell.
ROOMS = dict(zip(GUESTS, random.Random(0).sample(range(100, 400), len(GUESTS)), strict=True))
WORKED_EXAMPLE = [
    {"role": "system", "content": "You are a receptionist."},
    {"role": "user", "content": "Where is Tom?"},
    {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "room", "arguments": {"guest": "Tom"}}}],
    },
    {"role": "tool", "content": "417"},
    {"role": "assistant", "content": "Room 417."},
]


def room(guest: str):
    """Finds a guest's room.

    Args:
        guest: A name.
    """
    if guest not in ROOMS:
        raise ValueError("No such guest.")
    return ROOMS[guest]


def success(completions, guest, **_):
    """The score: a call, its result, and then an answer that gives that room and no other."""

    def succeeds(messages, number):
        looked_up = any(m["role"] == "tool" and m["content"] == number for m in messages)
        answer = messages[-1]
        answers = not answer.get("tool_calls") and "<" not in answer["content"]
        return looked_up and answers and re.findall(r"\d+", answer["content"]) == [number]

    pairs = zip(completions, guest, strict=True)
    return [float(succeeds(messages, str(ROOMS[own]))) for messages, own in pairs]


def progress(completions, guest, **_):
    """Credit for the parts of a call, since a whole one is rare at first."""

    def credit(reply, own):
        if calls := reply.get("tool_calls"):
            return 1.0 if calls[0]["function"]["arguments"] == {"guest": own} else 0.6
        parts = "<tool_call>", '"name": "room"', f'"guest": "{own}"'
        return sum(part in reply["content"] for part in parts) / 6

    return [credit(messages[0], own) for messages, own in zip(completions, guest, strict=True)]


def rows(guests):
    asked = [(guest, question.format(guest)) for guest in guests for question in QUESTIONS]
    return [
        {"prompt": [*WORKED_EXAMPLE, {"role": "user", "content": text}], "guest": guest}
        for guest, text in asked
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    outsize.rl(
        arguments.model,
        rows(GUESTS[HELD_OUT:]),
        [success, progress],
        arguments.out,
        tools=[room],
        eval_data=rows(GUESTS[:HELD_OUT]),
        max_tool_calling_iterations=1,
        max_completion_length=80,
        batch_size=4,
        max_steps=12,
        lr=3e-5,
        seed=arguments.seed,
        threads=arguments.threads,
    )
    lines = (arguments.out / "metrics.jsonl").read_text().splitlines()
    before, *steps = map(json.loads, lines)
    print(f"Before: {before['eval_rewards/success']:.1%}")
    print(f"After: {steps[-1]['eval_rewards/success']:.1%}")
    print(f"Largest logprob_gap: {max(step['logprob_gap'] for step in steps)}")


if __name__ == "__main__":
    main()
