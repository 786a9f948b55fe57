"""Codex and Claude Code, as far as a server sees them. The shapes follow Codex's source, Claude
Code's documentation and the two SDKs' types. The prompts are stand-ins of about the real size."""

import secrets
from typing import NamedTuple

GUIDE = "\n".join(f"{n}. Read before you edit, and run the tests afterwards." for n in range(300))
PATCH = '*** Begin Patch\n*** Add File: a.py\n+print("é")\n*** End Patch'
PIXEL = "iVBORw0KGgo" + "A" * 400


def arguments(**kinds):
    properties = {name: {"type": kind} for name, kind in kinds.items()}
    return {"type": "object", "properties": properties, "additionalProperties": False}


class Step(NamedTuple):
    """What the model is to say, and what the user said first, if anything."""

    reasoning: str
    text: str = ""
    call: tuple[str, dict] | None = None
    user: str | None = None


class Usage(NamedTuple):
    prompt: int
    cached: int


def _function(name, **kinds):
    described = {"name": name, "description": f"Does {name}.", "parameters": arguments(**kinds)}
    return {"type": "function", "strict": False, **described}


class Codex:
    steps = (
        Step("Look first.", call=("exec_command", {"cmd": "ls"}), user="Add a.py."),
        Step("Write it.", call=("apply_patch", {"input": PATCH})),
        Step("See the plot.", call=("view_image", {"path": "a.png"})),
        Step("All is well.", "I added it."),
        Step("Ask the docs.", call=("mcp__docs__find", {"words": "print"}), user="File a bug."),
        Step("Find a tool.", call=("tool_search", {"query": "bugs"})),
        Step("Use it.", call=("mcp__bugs__open", {"title": "Plot"})),
        Step("Done.", "It is filed."),
    )

    def __init__(self, client):
        self._client, self.calls = client, []
        self._items = [self._says("developer", "Writes outside the folder need approval.")]
        self._items += [self._says("user", "<environment_context>/src</environment_context>")]

    def body(self):
        grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin" /.+/'}
        tools = [
            _function("exec_command", cmd="string", yield_time_ms="number"),
            _function("view_image", path="string"),
            {"type": "custom", "name": "apply_patch", "description": "Edits.", "format": grammar},
            self._namespace("mcp__docs", _function("find", words="string")),
            {"type": "web_search", "external_web_access": False},
            {"type": "image_generation", "output_format": "png"},
            {"type": "tool_search", "execution": "client", "description": "Finds more tools."}
            | {"parameters": arguments(query="string")},
        ]
        return {
            "model": "tiny",
            "instructions": GUIDE,
            "input": self._items,
            "tools": tools,
            "tool_choice": "auto",
            "parallel_tool_calls": True,
            "reasoning": {"effort": "xhigh", "summary": "auto", "context": "all_turns"},
            "store": False,
            "include": ["reasoning.encrypted_content"],
            "prompt_cache_key": "a-thread",
            "text": {"verbosity": "low"},
        }

    def take(self, step):
        self._items += [self._says("user", step.user)] if step.user else []
        extra = {"client_metadata": {"turn": secrets.token_hex()}}
        *_, last = self._client.responses.create(**self.body(), extra_body=extra, stream=True)
        assert last.type == "response.completed", last
        for item in last.response.to_dict()["output"]:
            del item["id"], item["status"]  # It stores nothing, so it sends no ids back.
            self._items.append(item)
            if "call_id" in item:
                self.calls.append({name: item[name] for name in item.keys() - {"call_id"}})
                self._items.append({"call_id": item["call_id"], **self._result(item)})
        assert last.response.output_text == step.text
        usage = last.response.usage
        return Usage(usage.input_tokens, usage.input_tokens_details.cached_tokens)

    def _result(self, call):
        if call["type"] == "tool_search_call":
            deferred = _function("open", title="string") | {"defer_loading": True}
            found = {"execution": "client", "tools": [self._namespace("mcp__bugs", deferred)]}
            return {"type": "tool_search_output", "status": "completed", **found}
        image = [{"type": "input_image", "image_url": f"data:image/png;base64,{PIXEL}"}]
        output = image if call["name"] == "view_image" else "Process exited with code 0"
        return {"type": f"{call['type']}_output", "output": output}

    def _namespace(self, name, tool):
        return {"type": "namespace", "name": name, "description": f"Of {name}.", "tools": [tool]}

    def _says(self, role, text):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}


class ClaudeCode:
    steps = (
        Step("Look first.", call=("Bash", {"command": "ls"}), user="What does the plot show?"),
        Step("Open it.", call=("Read", {"file_path": "a.png"})),
        Step("I cannot see it.", "It is an image."),
        Step("Find a tool.", call=("ToolSearch", {"query": "bugs"}), user="File a bug."),
        Step("Use it.", call=("mcp__bugs__open", {"title": "Plot"})),
        Step("Done.", "It is filed."),
    )

    def __init__(self, client):
        self._client, self._messages, self.calls = client, [], []
        self._tools = [
            self._tool("Bash", command="string", timeout="number"),
            self._tool("Read", file_path="string"),
            self._tool("ToolSearch", query="string"),
            {"type": "web_search_20250305", "name": "web_search", "max_uses": 8},
        ]

    def body(self):
        billing = f"x-anthropic-billing-header: cc_version=2.1; cch={secrets.token_hex(3)};"
        kept = {"cache_control": {"type": "ephemeral"}}
        return {
            "model": "tiny",
            "max_tokens": 32000,
            "system": [self._text(billing), self._text("You edit code."), self._text(GUIDE) | kept],
            "messages": self._messages,
            "tools": self._tools,
            "metadata": {"user_id": "someone"},
            "thinking": {"type": "adaptive", "display": "omitted"},
            "output_config": {"effort": "high"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        }

    def take(self, step):
        if step.user:
            self._messages.append({"role": "user", "content": [self._text(step.user)]})
            self._messages.append({"role": "system", "content": [self._text("It is Monday.")]})
        with self._client.beta.messages.stream(**self.body(), betas=["claude-code"]) as stream:
            message = stream.get_final_message()
        blocks = [block.model_dump(exclude_none=True) for block in message.content]
        self._messages.append({"role": "assistant", "content": blocks})
        assert (
            "".join(block.get("text", block.get("thinking", "")) for block in blocks) == step.text
        )
        for call in (block for block in blocks if block["type"] == "tool_use"):
            self.calls.append((call["name"], call["input"]))
            result = {"type": "tool_result", "tool_use_id": call["id"]}
            reminder = self._text("<system-reminder>The list of tasks is empty.</system-reminder>")
            content = [result | {"content": self._result(call["name"])}, reminder]
            self._messages.append({"role": "user", "content": content})
        cached = message.usage.cache_read_input_tokens
        return Usage(message.usage.input_tokens + cached, cached)

    def _result(self, name):
        if name == "ToolSearch":  # A deferred tool is sent only once it has been found.
            self._tools.insert(0, self._tool("mcp__bugs__open", title="string"))
            self._tools[0]["defer_loading"] = True
            return [{"type": "tool_reference", "tool_name": "mcp__bugs__open"}]
        source = {"type": "base64", "media_type": "image/png", "data": PIXEL}
        return [{"type": "image", "source": source}] if name == "Read" else "a.png"

    def _tool(self, name, **kinds):
        return {"name": name, "description": f"Does {name}.", "input_schema": arguments(**kinds)}

    def _text(self, text):
        return {"type": "text", "text": text}
