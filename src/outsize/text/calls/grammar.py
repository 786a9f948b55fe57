"""Keeps a reply's calls well formed, and to the tools that were given."""

from outsize.text.calls.form import CallFormat
from outsize.text.calls.keywords import KeywordSyntax
from outsize.text.grammar import ANY_TEXT, BLANK, Grammar, Markers, literal, spaced, terminal
from outsize.text.patterns import GAP, atoms, exactly, is_tag, loosely, one_of
from outsize.text.tools import AllowedCalls, Tool, names_pattern

_Groups = dict[str, list[Tool]]


def call_grammar(calls: AllowedCalls, markers: Markers) -> Grammar | None:
    """The grammar of calls. A forced one is spelled as the template does. Others may stray."""
    syntax = calls.format.syntax
    if calls.unchecked and isinstance(syntax, KeywordSyntax) and syntax.is_ambiguous:
        return None  # A lexer cannot look far enough ahead to find the end of such text.
    groups, rules = calls.argument_rules()
    if calls.required:
        return Grammar("\n".join([*_forced(calls, groups, markers), *rules]), reply="calls")
    answer = calls.otherwise.rules if calls.otherwise else f"answer: {ANY_TEXT}"
    own = [*_openings(calls, groups, markers), *_calls(calls, groups, markers)]
    text = "\n".join([answer, *own, *rules])
    return Grammar(text, "text | calls", may_end_in_reasoning=calls.unchecked)


def _forced(calls: AllowedCalls, groups: _Groups, markers: Markers) -> list[str]:
    form = calls.format

    def call_after(lead: str) -> str:
        heads = {rule: exactly(form.head, names_pattern(own)) for rule, own in groups.items()}
        return " | ".join(f"{terminal(lead + head)} {rule}" for rule, head in heads.items())

    # SentencePiece puts a space after a special token.
    openings = [exactly(each.lstrip()).replace(r"\]\[", r"\] ?\[") for each in form.openings]
    opening = BLANK + one_of(openings)
    # The header of reasoning may begin like a call's, and only a whole head tells them apart.
    first = call_after(opening) if markers.framed else f"{terminal(opening)} call"
    more = f"({terminal(exactly(form.tail + form.between))} call)*" * calls.parallel
    last = terminal(exactly(form.tail + form.last))
    return ["answer:", f"calls: ({first}) {more} {last}", f"call: {call_after('')}"]


def _openings(calls: AllowedCalls, groups: _Groups, markers: Markers) -> list[str]:
    """Defines `calls`, and `text_or_calls` for after them. The lexer never goes back, so what
    shows that text has become a call is one terminal, and a lazy one, which ends at once."""
    form, (marked, bare) = calls.format, calls.openings(markers)
    rules, anywhere, at_start = [], [], []
    for number, opening in enumerate(marked):
        trigger, rest = form.trigger(opening)
        lead = terminal(GAP) if calls.leading else ANY_TEXT
        rules.append(f"trigger_{number}[lazy]: {lead} {terminal(trigger)}")
        anywhere.append(f"trigger_{number} {_terminals(rest)} call rest")
    if bare:
        opening = one_of(["".join(form.pieces(each)) for each in bare])
        for rule, tools in groups.items():
            head = opening + form.head_pattern(names_pattern(tools))
            rules.append(f"bare_{rule}[lazy]: {terminal(head)}")
            at_start.append(f"bare_{rule} {_arguments(form, rule)} rest")
    if markers.framed and bare and not calls.leading:
        opening, closing = spaced(markers.preamble_open), literal(markers.preamble_close.strip())
        rules.append(f"preamble[lazy]: {opening} {ANY_TEXT} {closing}")
        at_start = [f"preamble? ({' | '.join(at_start)})"]
    return [
        f"calls: {' | '.join(anywhere + at_start)}",
        f"text_or_calls: {' | '.join([ANY_TEXT, *anywhere])}",
        *rules,
    ]


def _calls(calls: AllowedCalls, groups: _Groups, markers: Markers) -> list[str]:
    """Defines `call` and `rest`. A reply may end before its closing tags, or go on after them."""
    form, ways = calls.format, []
    for rule, tools in groups.items():
        names = names_pattern(tools)
        ways.append(f"{terminal(form.head_pattern(names))} {_arguments(form, rule)}")
        if form.keys and rule == "any_arguments":
            start, name = rf"{GAP}\{{", form.name_member(names)
            ways.append(terminal(start + name + form.tail_pattern))
            after = terminal(f"{GAP},{name}{form.tail_pattern}")
            ways.append(f"{terminal(start + form.arguments_key)} {terminal(GAP)} {rule} {after}")
    is_marked = form.openings[0] in calls.openings(markers)[0]
    goes_on = calls.parallel and not (calls.leading or form.taught) and is_marked
    ending = "text_or_calls" if goes_on else terminal(GAP)
    closing = form.pieces(form.last) if any(map(is_tag, atoms(form.last))) else loosely(form.last)
    for piece in reversed(closing):
        ending = f"({terminal(piece)} {ending})?"
    again = [form.between, *(each for each in form.openings[:1] if each.strip())]
    more = " | ".join(_terminals(form.pieces(each)) or '""' for each in again)
    return [f"call: {' | '.join(ways)}", f"rest: {f'(({more}) call)*' * calls.parallel} {ending}"]


def _arguments(form: CallFormat, rule: str) -> str:
    return f"{terminal(GAP) * (not form.syntax.literals)} {rule} {terminal(form.tail_pattern)}"


def _terminals(patterns: list[str]) -> str:
    return " ".join(map(terminal, patterns))
