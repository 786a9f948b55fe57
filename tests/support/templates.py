"""Small chat templates that write tools and calls as each family's own does."""

_CALL = '{"name": "{{ c.function.name }}", "KEY": {{ c.function.arguments | tojson }}}'
_TOOLS = "{% if tools %}tools: {{ tools | tojson }}\n{% endif %}"


def _template(calls, opening="", ending=""):
    return (
        f"{{{{ bos_token }}}}{_TOOLS}{{% for m in messages %}}{opening}{{{{ m.role }}}}: "
        f"{{{{ m.content }}}}{{% if m.tool_calls %}}{calls}{{% endif %}}<|end|>\n{{% endfor %}}"
        f"{{% if add_generation_prompt %}}assistant: {ending}{{% endif %}}"
    )


def _each(text, separator, key="arguments"):
    return (
        f"{{% for c in m.tool_calls %}}{text.replace('KEY', key)}"
        f"{{% if not loop.last %}}{{{{ {separator!r} }}}}{{% endif %}}{{% endfor %}}"
    )


HERMES = _template(
    _each(f"<tool_call>\n{_CALL}\n</tool_call>", "\n"),
    ending="{% if enable_thinking %}<think>\n{% else %}<think></think>{% endif %}",
)
_NINE = "{% if c.id | length != 9 %}{{ raise_exception('Ids have 9 letters') }}{% endif %}"
_ONE = "{% if m.tool_calls | length > 1 %}{{ raise_exception('One call a turn') }}{% endif %}"
FAMILIES = {
    "hermes": HERMES,
    "mistral": _template(f"[TOOL_CALLS][{_each(_NINE + _CALL, ', ')}]"),
    "mistral args": _template(
        _each("[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}", "")
    ),
    "llama3": _template(_ONE + _each(_CALL, "", "parameters"), "<|start_header_id|>{# ipython #}"),
    "granite": _template("", "<|start_of_role|>"),
}
