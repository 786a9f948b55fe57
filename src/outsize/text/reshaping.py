"""Reshapes a conversation to the order of turns that a template accepts.

Each mend applies only where a probe shows that the template needs it. What it does to a turn
depends on that turn's neighbours alone, so a conversation that grows keeps its prompt's prefix
wherever the template does.
"""

from collections.abc import Collection, Iterator, Mapping
from itertools import groupby
from typing import Any

from outsize.text.messages import INSTRUCTING, Turn, paragraphs, reasoning_of, with_reasoning
from outsize.text.rendering import PROBE_QUESTION, Renderer

RESULT_TAGS = ("<tool_response>\n", "\n</tool_response>")
# What stands in where a template insists on a turn that the conversation lacks.
_FILLERS = {"user": "Continue.", "assistant": "Understood.", "tool": "No result."}
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def reshaped(turns: list[Turn], template: Renderer) -> list[Turn]:
    for mend in _instructions, _results, _empty_turns, _repeats, _openings, _late_system:
        turns = list(mend(turns, template))
    return turns


def accepted_variables(
    variables: Mapping[str, Any], template: Renderer, known_efforts: Collection[str]
) -> dict[str, Any]:
    """The variables, with the nearest effort that the template takes, and its own switch."""
    accepted, effort = dict(variables), variables.get("reasoning_effort")
    if "enable_thinking" in variables and "enable_thinking" not in template.source:
        accepted.setdefault("thinking", variables["enable_thinking"])  # DeepSeek's name for it.
    if effort in EFFORTS and "reasoning_effort" in template.source:
        wanted = EFFORTS.index(effort)
        # Any effort is nearer to another than to none, and a tie goes to the higher.
        order = sorted(range(len(EFFORTS)), key=lambda n: (n == 0 < wanted, abs(n - wanted), -n))
        del accepted["reasoning_effort"]
        for level in (EFFORTS[n] for n in order if EFFORTS[n] in known_efforts):
            trial = accepted | {"reasoning_effort": level}
            if template.attempt([PROBE_QUESTION], **trial, add_generation_prompt=True):
                return trial
    return accepted


def result_as_user(turn: Turn) -> Turn:
    return {"role": "user", "content": turn["content"].join(RESULT_TAGS)}


def _instructions(turns: list[Turn], template: Renderer) -> Iterator[Turn]:
    """Those at the start become one. A later one stays in its place, in a turn of another
    role if need be."""
    if any(turn["role"] == "developer" for turn in turns) and not (
        "developer" in template.source and template.shows("du")
    ):
        turns = [t | {"role": "system"} if t["role"] == "developer" else t for t in turns]
    count = next((n for n, turn in enumerate(turns) if turn["role"] not in INSTRUCTING), len(turns))
    opening, rest = turns[:count], turns[count:]
    if count > 1 and not template.shows("".join(t["role"][0] for t in opening[:3]) + "u"):
        opening = [opening[0] | {"content": paragraphs(*(turn["content"] for turn in opening))}]
    if opening and not template.shows("su" if rest else "s"):
        asked = rest.pop(0) if rest and rest[0]["role"] == "user" else {"content": ""}
        text = paragraphs(*(turn["content"] for turn in (*opening, asked)))
        opening = [asked | {"role": "user", "content": text}]
    kept = opening
    for turn in rest:
        if turn["role"] in INSTRUCTING:
            before = {"user": "su", "tool": "suct"}.get(kept[-1]["role"], "sua")
            shape = before + turn["role"][0]
            if not all(template.shows(shape + after) for after in ("", "u", "au")):
                turn = turn | {"role": "user"}
                if kept[-1]["role"] == "tool":  # After a user's turn, templates drop reasoning.
                    result = kept.pop()
                    turn = result | {"content": paragraphs(result["content"], turn["content"])}
        kept.append(turn)
    yield from kept


def _results(turns: list[Turn], template: Renderer) -> Iterator[Turn]:
    """Gives each call a result and each result a call, and has the assistant answer results."""
    waiting: list[str] = []
    called, before = False, ""
    for turn in turns:
        if turn["role"] == "tool" and not before and not template.shows("ta"):
            yield _filler("user")
        if turn["role"] != "tool":
            if waiting and not template.shows("ucu"):
                for call_id in waiting:
                    yield _filler("tool") | {"tool_call_id": call_id}
                before = "tool"
            waiting = [call["id"] for call in turn.get("tool_calls", ())]
            called = bool(waiting)
        elif turn["tool_call_id"] in waiting:
            waiting.remove(turn["tool_call_id"])
        elif waiting and not template.shows("ucx"):
            turn = turn | {"tool_call_id": waiting.pop(0)}
        elif not template.shows("ucx" if called else "uata" if before == "assistant" else "ut"):
            turn, called = result_as_user(turn), False
        if turn["role"] == "user" and before == "tool" and not template.shows("uctu"):
            yield _filler("assistant")
        before = before if turn["role"] in INSTRUCTING and not before else turn["role"]
        yield turn


def _empty_turns(turns: list[Turn], template: Renderer) -> Iterator[Turn]:
    shapes = {"system": "Su", "user": "U", "assistant": "uAu", "tool": "ucT"}
    for turn in turns:
        empty = not (turn["content"].strip() or "tool_calls" in turn or "tools" in turn)
        if not empty or template.shows(shapes.get(turn["role"], "Su")):
            yield turn
        elif turn["role"] in _FILLERS:
            yield turn | _filler(turn["role"])


def _repeats(turns: list[Turn], template: Renderer) -> Iterator[Turn]:
    """Joins turns of one role, for a template that wants the roles to alternate."""
    shapes = {"user": "uu", "assistant": "uaau"}
    for role, turns_of_role in groupby(turns, lambda turn: turn["role"]):
        run = list(turns_of_role)
        must_join = run[1:] and role in shapes and not template.shows(shapes[role])
        if not must_join:
            yield from run
        elif "tool_calls" in run[-1] and not template.shows("ub"):  # It drops text beside calls.
            yield from [_joined(run[:-1]), _filler("user"), run[-1]]
        else:
            yield _joined(run)


def _openings(turns: list[Turn], template: Renderer) -> Iterator[Turn]:
    """Has the user speak first, for a template that cannot start with the assistant."""
    first = next((n for n, turn in enumerate(turns) if turn["role"] not in INSTRUCTING), None)
    if first is not None and turns[first]["role"] == "assistant":
        asks = any(turn["role"] == "user" for turn in turns)
        if not template.shows("s" * bool(first) + "a" + "u" * asks):
            turns = [*turns[:first], _filler("user"), *turns[first:]]
    yield from turns


def _late_system(turns: list[Turn], template: Renderer) -> Iterator[Turn]:
    """Mistral's older templates put the system message in the user's last turn, but only while
    nothing follows that."""
    users = [place for place, turn in enumerate(turns) if turn["role"] == "user"]
    is_followed = users and turns[0]["role"] == "system" and turns[-1]["role"] != "user"
    if is_followed and not template.shows("sua"):
        asked, after = turns[users[-1]], turns[users[-1] + 1 :]
        text = paragraphs(turns[0]["content"], asked["content"])
        turns = [*turns[1 : users[-1]], asked | {"content": text}, *after]
    yield from turns


def _joined(run: list[Turn]) -> Turn:
    turn = run[0] | {"content": paragraphs(*(turn["content"] for turn in run))}
    if calls := [call for each in run for call in each.get("tool_calls", ())]:
        turn["tool_calls"] = calls
    return with_reasoning(turn, paragraphs(*map(reasoning_of, run)))


def _filler(role: str) -> Turn:
    return {"role": role, "content": _FILLERS[role]}
