"""The tools of `/v1/responses`. A model knows only functions, so every kind becomes one."""

from collections.abc import Iterator
from typing import ClassVar, Literal

from outsize.server.conversation import warn_left_out
from outsize.server.encoding import Json
from outsize.server.errors import unsupported
from outsize.server.fields import Fields, Objects
from outsize.text.messages import paragraphs
from outsize.text.tools import Tool

INPUT = "input"  # A custom tool's one argument.
SEARCH = "tool_search"
# The types of the tools that OpenAI runs, or whose use only its own models know, begin so.
BUILT_IN = (
    "apply_patch",
    "clock",
    "code_interpreter",
    "computer",
    "file_search",
    "image_generation",
    "local_shell",
    "mcp",
    "programmatic_tool_calling",
    "shell",
    "tool_search",
    "video",
    "web_search",
)
_DEFAULT_NAMESPACE = "functions"


class _DeclaredTool(Fields):
    harmless = ("output_schema",)
    neutral: ClassVar[Json] = {"allowed_callers": ["direct"], "async": False}
    type: str
    description: str = ""
    defer_loading: bool = False


class _FunctionTool(_DeclaredTool):
    name: str
    parameters: Json | None = None
    strict: bool = False


class _InputFormat(Fields):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class _CustomTool(_DeclaredTool):
    """A tool that takes free text."""

    name: str
    format: _InputFormat = _InputFormat(type="text")

    def parameters(self) -> Json:
        text = "The tool's input, as plain text."
        if self.format.type == "grammar":
            text += f" It follows this {self.format.syntax} grammar:\n{self.format.definition}"
        properties = {INPUT: {"type": "string", "description": text}}
        closed = {"required": [INPUT], "additionalProperties": False}
        return {"type": "object", "properties": properties, **closed}


class _ToolNamespace(_DeclaredTool):
    name: str
    tools: Objects[Json]


class _SearchTool(_DeclaredTool):
    """A search of the deferred tools, which the client runs and answers with definitions."""

    execution: Literal["client"]
    parameters: Json | None = None


class _ToolList(Fields):
    tools: Objects[Json]


def flat_name(name: object, namespace: object) -> object:
    if not isinstance(name, str) or namespace in (None, "", _DEFAULT_NAMESPACE):
        return name
    return f"{str(namespace).rstrip('_')}__{name}"


class ToolSet:
    """A request's tools as functions, and the way back from a function to its kind of call."""

    def __init__(self, declared: list[Json]) -> None:
        unset = {"parameters": None, "strict": False}
        own = [tool for tool in declared if not _is_built_in(tool)]
        self.echoed = [unset | tool if tool.get("type") == "function" else tool for tool in own]
        self.listed: list[Tool] = []  # At the start of the prompt.
        self.calls: dict[str, Json] = {}  # For each flat name, the fields that its calls have.
        self.add(declared)

    def add(self, declared: object) -> None:
        """Lists tools. Deferred ones too, unless the client has a search that would load them."""
        tools = list(self._flattened(declared))
        searches = any(call["type"] == "tool_search_call" for call in self.calls.values())
        self.listed += [tool for tool, deferred in tools if not (deferred and searches)]

    def read(self, declared: object) -> list[Tool]:
        """Tools that are loaded in the course of the conversation."""
        return [tool for tool, _ in self._flattened(declared)]

    def _flattened(
        self, declared: object, namespace: str | None = None, lead: str = ""
    ) -> Iterator[tuple[Tool, bool]]:
        """Each with whether it is deferred. `lead` is said once, before the first description."""
        for given in _ToolList.model_validate({"tools": declared}).tools:
            if _is_built_in(given):
                warn_left_out(given["type"][:40])
            elif given.get("type") == "namespace" and namespace is None:
                group = _ToolNamespace.model_validate(given)
                for tool, deferred in self._flattened(group.tools, group.name, group.description):
                    yield tool, deferred or group.defer_loading
            else:
                yield self._tool(given, namespace, lead), bool(given.get("defer_loading"))
                lead = ""

    def _tool(self, given: Json, namespace: str | None, lead: str) -> Tool:
        tool: _FunctionTool | _CustomTool | _SearchTool
        match given.get("type"):
            case "function":
                tool = _FunctionTool.model_validate(given)
                call, parameters = {"type": "function_call", "name": tool.name}, tool.parameters
            case "custom":
                tool = _CustomTool.model_validate(given)
                call = {"type": "custom_tool_call", "name": tool.name}
                parameters = tool.parameters()
            case "tool_search":
                tool = _SearchTool.model_validate(given)
                call = {"type": "tool_search_call", "execution": "client"}
                parameters = tool.parameters
            case other:
                raise unsupported(f"A tool of type {str(other)[:40]!r}", "Send functions.")
        name = str(flat_name(call.get("name", SEARCH), namespace))
        self.calls[name] = call | ({"namespace": namespace} if namespace else {})
        strict = isinstance(tool, _CustomTool) or bool(given.get("strict"))
        return Tool(name, paragraphs(lead, tool.description), parameters, strict)


def _is_built_in(tool: Json) -> bool:
    kind = tool.get("type")
    return isinstance(kind, str) and kind.startswith(BUILT_IN) and tool.get("execution") != "client"
