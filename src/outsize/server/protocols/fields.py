"""What the protocols' bodies share. A field that is not declared is refused, and null is absent."""

import uuid
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from outsize.engine.outputs import Logprob
from outsize.engine.params import StructuredOutputsParams
from outsize.engine.scores import unpacked
from outsize.server.costs import MAX_MESSAGES
from outsize.server.encoding import Json, LazyList, batches
from outsize.server.errors import ApiError, unsupported
from outsize.server.processor import GenerationRequest, PreparedRequest
from outsize.server.transport import Reply

MAX_FIELDS = 128
MAX_N = 128
MAX_TOP_LOGPROBS = 20
_Item = TypeVar("_Item")
# A report on every wrong item of a long list would take a hundred times the body's memory.
Items = Annotated[list[_Item], Field(fail_fast=True)]
Objects = Annotated[list[_Item], Field(fail_fast=True, max_length=MAX_MESSAGES)]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_EFFORT_TOKENS = {"none": 0, "minimal": 256, "low": 1024, "medium": 4096}


class Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    # These cannot change the output.
    harmless: ClassVar[tuple[str, ...]] = ()
    # These could, except with the values given.
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {}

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
            if name not in cls.harmless and value not in (None, *cls.neutral.get(name, ()))
        }


class Body(Fields):
    """Of a route that generates."""

    model: str | None = None
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    priority: int = 0

    @property
    def choices(self) -> int:
        return 1

    def sampling(self) -> Json:
        # OpenAI allows a top_p of 0, which keeps the likeliest token alone.
        top_p = 1e-30 if self.top_p == 0 else self.top_p
        return {
            "temperature": self.temperature,
            "top_p": top_p,
            "top_k": self.top_k,
            "seed": self.seed,
        }

    def ask(self) -> GenerationRequest:
        raise NotImplementedError

    def reply(self, job: PreparedRequest) -> Reply:
        raise NotImplementedError


class SchemaFormat(Fields):
    harmless = ("name", "strict")  # Every schema is followed strictly.
    type: Literal["text", "json_object", "json_schema"] = "json_schema"
    description: str | None = None  # For the model to read, so it joins the system message.
    json_schema: Json | None = Field(None, alias="schema")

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


def effort_variables(effort: Effort | None) -> Json:
    return {"enable_thinking": effort != "none", "reasoning_effort": effort} if effort else {}


def effort_budget(effort: Effort | None) -> int | None:
    return _EFFORT_TOKENS.get(effort or "")


def only_one(**given: object) -> None:
    if len(names := [name for name, value in given.items() if value is not None]) > 1:
        raise unsupported(names[1], f"It cannot go with {names[0]}.")


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


def likeliest(scores: dict[int, Logprob], count: int) -> list[Logprob]:
    return sorted((s for s in scores.values() if s.rank <= count), key=lambda score: score.rank)


def token_logprobs(
    tokens: Sequence[int], logprobs: Sequence[Mapping[int, Logprob]], count: int
) -> LazyList:
    def entry(score: Logprob) -> Json:
        return {"token": score.decoded_token, "logprob": score.logprob, "bytes": list(score.bytes)}

    def entries(token: int, scores: dict[int, Logprob]) -> Json:
        return entry(scores[token]) | {"top_logprobs": list(map(entry, likeliest(scores, count)))}

    return LazyList(
        list(map(entries, tokens[batch], map(unpacked, logprobs[batch])))
        for batch in batches(len(logprobs))
    )
