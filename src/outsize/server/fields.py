"""What all request bodies share. A field that is not declared is refused, and null is absent."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from outsize.engine.engine import Engine
from outsize.engine.params import SamplingParams, StructuredOutputsParams
from outsize.engine.pooler import PooledInput
from outsize.server.budget import Account
from outsize.server.conversation import MAX_MESSAGES, Conversation
from outsize.server.encoding import Json
from outsize.server.errors import ApiError
from outsize.text.image_parts import MessageImages

MAX_FIELDS = 128
_SAMPLING_FIELDS = {field.name for field in dataclasses.fields(SamplingParams)}
_Item = TypeVar("_Item")
# A report on every wrong item of a long list would take a hundred times the body's memory.
Items = Annotated[list[_Item], Field(fail_fast=True)]
Objects = Annotated[list[_Item], Field(fail_fast=True, max_length=MAX_MESSAGES)]


class Fields(BaseModel):
    """A JSON object in a request."""

    model_config = ConfigDict(extra="forbid", strict=True)
    harmless: ClassVar[tuple[str, ...]] = ()  # Fields that cannot change the output.
    neutral: ClassVar[Json] = {}  # Fields that could, each with the one value that does not.

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if len(given) > MAX_FIELDS:
            raise ValueError(f"it has more than {MAX_FIELDS} fields")
        return {
            name: int(value) if _is_whole(value) else value
            for name, value in given.items()
            if name not in cls.harmless and value not in (None, cls.neutral.get(name))
        }


class TextPrompts(NamedTuple):
    """Prompts that go to the model as they are, with no chat template."""

    prompts: Sequence[str | Sequence[int]]
    add_special_tokens: bool
    echo: bool  # Whether the reply needs their text.
    suffix: str = ""  # With one, the reply is what lies between a prompt and it.


class ModelRequest(Fields):
    """The body of a route that takes steps of a model."""

    capability: ClassVar[str] = "completion"  # Which that must have.
    model: str | None = None
    priority: int = 0

    @property
    def choices(self) -> int:
        return 1

    def recall(self, account: Account) -> None:
        """Takes in whatever it refers to that the server has stored."""


class PooledRequest(ModelRequest):
    """The body of a route that gives embeddings or scores."""

    capability = "embedding"

    def inputs(self, engine: Engine) -> Iterable[PooledInput]:
        raise NotImplementedError


class GenerationRequest(ModelRequest):
    """The body of a route that generates. Each protocol adds its own fields."""

    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None

    def inputs(self, images: MessageImages | None = None) -> Conversation | TextPrompts:
        """`images` gets those of a conversation, for a model that takes them."""
        raise NotImplementedError

    def sampling(self) -> Json:
        """Fields of `SamplingParams`, by default those of the same name. None is not given."""
        same = {name: value for name, value in self if name in _SAMPLING_FIELDS}
        # OpenAI allows a top_p of 0, which keeps the likeliest token alone.
        return same | {"top_p": 1e-30 if self.top_p == 0 else self.top_p}


class SchemaFormat(Fields):
    """The format that an answer must have."""

    harmless = ("name", "strict")  # Every schema is followed strictly.
    type: Literal["text", "json_object", "json_schema"] = "json_schema"
    description: str | None = None  # For the model to read, so it joins the system message.
    json_schema: Json | None = Field(default=None, alias="schema")

    def structure(self) -> StructuredOutputsParams | None:
        if self.type == "text":
            return None
        if self.type == "json_object":
            return StructuredOutputsParams(json_object=True)
        if self.json_schema is None:
            raise ApiError(400, "A format of type json_schema needs a schema.")
        return StructuredOutputsParams(json=self.json_schema)


def _is_whole(value: object) -> bool:
    """In JSON, 16.0 is an integer."""
    return isinstance(value, float) and value.is_integer() and abs(value) < 2**53
