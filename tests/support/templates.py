"""Small chat templates that write tools and calls as each family's own does."""

import importlib.util
import re
from pathlib import Path

from outsize.text.tokenizer import Tokenizer
from support import tiny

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

# Like gpt-oss's, it shows one call a turn, reads instructions only from the first message, and
# keeps reasoning only for the last turn, or for calls that no answer has followed yet.
HARMONY = """
{%- macro says(header, text, ending="<|end|>") -%}
<|start|>{{ header }}<|message|>{{ text }}{{ ending }}
{%- endmacro -%}
{{ says("system", "Reasoning: " ~ reasoning_effort | default("medium")) }}
{%- set rules = messages[0].content if messages[0].role in ("system", "developer") else "" -%}
{%- if rules or tools -%}
  {{ says("developer", rules ~ (tools or []) | map(attribute="function.name") | join(",")) }}
{%- endif -%}
{%- set state = namespace(tool=none) -%}
{%- for m in messages -%}
  {%- if m.role == "user" -%}
    {{ says("user", m.content) }}
  {%- elif m.role == "tool" -%}
    {{ says("functions." + state.tool + " to=assistant<|channel|>commentary", m.content | tojson) }}
  {%- elif m.tool_calls -%}
    {%- if m.content and m.thinking %}{{ raise_exception("One text before a call") }}{% endif -%}
    {%- set later = messages[loop.index:] | selectattr("role", "eq", "assistant") -%}
    {%- if (m.content or m.thinking) and not later | rejectattr("tool_calls") | list -%}
      {{ says("assistant<|channel|>analysis", m.content or m.thinking) }}
    {%- endif -%}
    {%- set state.tool = m.tool_calls[0].function.name -%}
    {%- set header = "assistant to=functions." ~ state.tool ~ "<|channel|>commentary json" -%}
    {{ says(header, m.tool_calls[0].function.arguments | tojson, "<|call|>") }}
  {%- elif m.role == "assistant" -%}
    {%- set ends = loop.last and not add_generation_prompt -%}
    {%- if ends and m.thinking %}{{ says("assistant<|channel|>analysis", m.thinking) }}{% endif -%}
    {{ says("assistant<|channel|>final", m.content, "<|return|>" if ends else "<|end|>") }}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt %}<|start|>assistant{% endif -%}
"""


def trl_templates():
    """Other people's templates by name, from the installed package, without importing it."""
    folder = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
    return {
        path.stem: path.read_text(encoding="utf-8")
        for path in sorted(folder.glob("*.jinja"))
        if not path.stem.endswith("_training")
    }


def tokenizer_for(folder, *sources):
    """Saves a tokenizer of bytes, for which every tag in the templates is a special token."""
    tags = {
        tag
        for source in sources
        for tag in re.findall(r"<[^<>\s'+~]{2,40}>|\[/?[A-Z_]{4,}\]", source)
    }
    own = tiny.tokenizer()
    own.add_tokens(
        sorted(tags | {"<|system|>", "<|user|>", "<|assistant|>", "<|constrain|>"}),
        special_tokens=True,
    )
    own.chat_template = sources[0]
    own.save_pretrained(folder)
    return Tokenizer(folder, list(folder.iterdir()))


def _turns(calls):
    return (
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
        f"{{% if m.tool_calls %}}{calls}{{% endif %}}</s>{{% endfor %}}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )


# Forms that none of TRL's templates has.
_ARGUMENTS = "{{ c.function.arguments | tojson }}"
OTHERS = {
    "kimi": _turns(
        "<|tool_calls_section_begin|>{% for c in m.tool_calls %}<|tool_call_begin|>{{ c.id }}"
        f"<|tool_call_argument_begin|>{_ARGUMENTS}<|tool_call_end|>{{% endfor %}}"
        "<|tool_calls_section_end|>"
    ),
    "call ids": _turns(
        f"{{% for c in m.tool_calls %}}{_NINE}[TOOL_CALLS]{{{{ c.function.name }}}}"
        f"[CALL_ID]{{{{ c.id }}}}[ARGS]{_ARGUMENTS}{{% endfor %}}"
    ),
    "ids last": _turns(
        '[TOOL_CALLS][{% for c in m.tool_calls %}{"name": "{{ c.function.name }}", "arguments": '
        + _ARGUMENTS
        + ', "id": "{{ c.id }}"}{{ ", " if not loop.last }}{% endfor %}]'
    ),
    "unreadable": _turns(
        "{% for c in m.tool_calls %}run {{ c.function.name }}"
        "{% for k, v in c.function.arguments.items() %} {{ k }} {{ v }}{% endfor %}{% endfor %}"
    ),
}
