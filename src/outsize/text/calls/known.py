"""The forms of calls that cannot be read off a template, because it never writes one."""

from collections.abc import Collection
from dataclasses import replace

from outsize.text.calls.form import CallFormat
from outsize.text.calls.keywords import KeywordSyntax
from outsize.text.patterns import ID, NAME


def json_calls(openings: tuple[str, ...], between: str, last: str) -> CallFormat:
    head = f'{{"name": "{NAME}", "arguments": '
    return CallFormat(openings, head, between, last, tail="}", keys=("name", "arguments"))


_HERMES = json_calls(("<tool_call>\n",), "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")
_GRANITE = json_calls(("<|tool_call|>[", "<tool_call>["), ", ", "]")
_PHI = json_calls(("<|tool_call|>[", "<|tool_calls|>[", "functools["), ", ", "]<|/tool_call|>")
_LFM_START, _PYTHON = "<|tool_call_start|>", KeywordSyntax("=", '"', ", ", ")", escapes=True)
_LFM = CallFormat((f"{_LFM_START}[",), f"{NAME}(", ", ", "]<|tool_call_end|>", _PYTHON)
# Each by a sign that its template has.
_BY_SIGN = {
    "<tool_call>": _HERMES,
    "<|start_of_role|>": _GRANITE,
    "<|/tool|>": _PHI,
    "<|tool_list_start|>": _LFM,
}


def known_format(source: str, added_tokens: Collection[str]) -> CallFormat:
    """The format of a template that writes no calls. A model with none is taught Hermes'."""
    if found := next((form for sign, form in _BY_SIGN.items() if sign in source), None):
        return found
    is_lfm = _LFM_START in added_tokens and "tools" in source
    return _LFM if is_lfm else replace(_HERMES, taught=True)


def with_known_strays(form: CallFormat) -> CallFormat:
    """The format, with what models are known to write though their templates do not."""
    if form.keys and not form.openings[0].strip():  # Llama 3
        return replace(form, openings=(*form.openings, "<|python_tag|>"))
    if form.head == f"{NAME}[ARGS]":  # Mistral
        return replace(form, stray_head=f"{NAME}[CALL_ID]{ID}[ARGS]")
    return form
