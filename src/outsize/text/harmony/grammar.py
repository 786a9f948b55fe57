"""Holds a reply to: perhaps reasoning, perhaps a preamble, and then an answer or one call."""

from outsize.errors import ModelError
from outsize.text.grammar import ANY_TEXT, Grammar, Phase, Thinking, any_of
from outsize.text.harmony import markers
from outsize.text.tokenizer import Tokenizer
from outsize.text.tools import AllowedCalls

# Parts are split from text, where a marker that was spelled out would pass for the token.
_FRAME = f"""FREE: {ANY_TEXT} & ~({ANY_TEXT} {any_of(markers.ALL)} {ANY_TEXT})
opening: start_token "assistant"
next: end_token opening
json_type: " json" | " "? constrain_token "json"
thought: channel_token "analysis" message_token FREE next
preamble: channel_token "commentary" message_token FREE next
final: channel_token "final" json_type? message_token answer
call_channel: channel_token ("commentary" | "analysis")"""
ANY_ANSWER = Grammar("answer: FREE")


def call_grammar(calls: AllowedCalls) -> Grammar:
    each, (groups, rules) = [], calls.argument_rules()
    for rule, tools in groups.items():
        recipient = any_of([f" to={markers.FUNCTIONS}{tool.name}" for tool in tools])
        header = f"({recipient} call_channel | call_channel {recipient}) json_type?"
        each.append(f"{header} message_token {rule}")
    call = f"call: ({' | '.join(each)}) call_token"
    answer = (calls.otherwise or ANY_ANSWER).rules
    text = "\n".join([answer, call, *rules])
    reply = "calls" if calls.required else "text | calls"
    return Grammar(text, reply, text_before_calls=not calls.leading)


def lark(grammar: Grammar, thinking: Thinking, tokenizer: Tokenizer) -> str:
    grammar.check_size()
    if thinking.phase is Phase.IN_FINAL:
        lead, answer, call = "", "answer", f"{'FREE' * grammar.text_before_calls} next call"
    else:
        opening = "opening" * (thinking.phase is Phase.BEFORE_HEADER)
        lead = f"{opening} thought? {'preamble?' * grammar.text_before_calls}"
        answer, call = "final", "call"
    ending = grammar.reply.replace("text", answer).replace("calls", call)
    tokens = [_token_rule(marker, tokenizer) for marker in markers.ALL]
    start = f"start: {lead} ({ending})"
    return "\n".join(["%llguidance {}", start, _FRAME, *tokens, grammar.rules, ""])


def _token_rule(marker: str, tokenizer: Tokenizer) -> str:
    if not (ids := tokenizer.ids_of([marker])):
        raise ModelError(f"The chat template is harmony's, but the tokenizer has no {marker}.")
    return f"{marker.strip('<|>')}_token: <[{min(ids)}]>"
