"""The forms of calls that cannot be read off a template, because it never writes one."""

from collections.abc import Sequence
from dataclasses import replace

from outsize.text.calls.form import CallFormat
from outsize.text.calls.keywords import KeywordSyntax
from outsize.text.patterns import ID, NAME


def json_calls(openings: tuple[str, ...], between: str, last: str) -> CallFormat:
    head = f'{{"name": "{NAME}", "arguments": '
    return CallFormat(openings, head, between, last, tail="}", keys=("name", "arguments"))


_HERMES = json_calls(("<tool_call>\n",), "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")
# Each by a sign that its model's template or vocabulary has.
_BY_SIGN = {
    "<|start_of_role|>": json_calls(("<|tool_call|>[", "<tool_call>["), ", ", "]"),  # Granite 3
    "<|/tool|>": json_calls(  # Phi-4-mini
        ("<|tool_call|>[", "<|tool_calls|>[", "functools["), ", ", "]<|/tool_call|>"
    ),
    "<|tool_call_start|>": CallFormat(  # LFM2
        ("<|tool_call_start|>[",),
        f"{NAME}(",
        ", ",
        "]<|tool_call_end|>",
        KeywordSyntax("=", '"', ", ", ")", escapes=True),
    ),
}
_BY_SIGN["<|tool_list_start|>"] = _BY_SIGN["<|tool_call_start|>"]


def known_format(source: str, added_tokens: Sequence[str]) -> CallFormat:
    """A model that has no form is taught that of Hermes."""
    if "<tool_call>" in source and "<|tool_call|>" not in source:
        return _HERMES
    found = (form for sign, form in _BY_SIGN.items() if sign in source or sign in added_tokens)
    return next(found, replace(_HERMES, taught=True))


def with_known_strays(form: CallFormat) -> CallFormat:
    """With what models are known to write though their templates do not."""
    if form.keys and not form.openings[0].strip():  # Llama 3
        return replace(form, openings=(*form.openings, "<|python_tag|>"))
    if form.head == f"{NAME}[ARGS]":  # Mistral
        return replace(form, stray_head=f"{NAME}[CALL_ID]{ID}[ARGS]")
    return form
