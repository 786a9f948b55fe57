"""What OpenAI's chat and text completions share, with vLLM's extensions."""

from collections.abc import Iterable, Iterator
from typing import Annotated, ClassVar, Literal, TypeVar

from pydantic import Field

from outsize.engine.handle import RequestHandle
from outsize.engine.outputs import Logprob
from outsize.engine.params import StructuredOutputsParams
from outsize.server.encoding import Json, LazyList
from outsize.server.errors import ApiError, unsupported
from outsize.server.fields import Fields, GenerationRequest, Items, SchemaFormat
from outsize.server.replies import Reply

MAX_N = 128
MAX_TOP_LOGPROBS = 20
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_CACHE_HINTS = ("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention")
HARMLESS = (*_CACHE_HINTS, "metadata", "safety_identifier", "service_tier", "store", "user")


class _StreamOptions(Fields):
    harmless = ("include_obfuscation",)
    include_usage: bool = False


class _ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: SchemaFormat = SchemaFormat()

    def structure(self) -> StructuredOutputsParams | None:
        return self.json_schema.model_copy(update={"type": self.type}).structure()


class _StructuredOutputs(Fields):
    schema_: Json | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Items[str] | None = None


class OpenAiRequest(GenerationRequest):
    """The fields of both kinds of completion."""

    harmless: ClassVar[tuple[str, ...]] = HARMLESS
    n: Annotated[int, Field(ge=1, le=MAX_N)] = 1
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Json | None = None
    allowed_token_ids: Items[int] | None = None
    bad_words: Items[str] | None = None
    min_tokens: int | None = None
    stop: str | Items[str] | None = None
    stop_token_ids: Items[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    response_format: _ResponseFormat = _ResponseFormat(type="text")
    structured_outputs: _StructuredOutputs | None = None
    stream_options: _StreamOptions = _StreamOptions()

    @property
    def choices(self) -> int:
        return self.n

    def sampling(self) -> Json:
        structure = self.response_format.structure()
        if structure and self.structured_outputs:
            raise unsupported("structured_outputs", "It cannot go with response_format.")
        if self.structured_outputs:
            structure = StructuredOutputsParams(**self.structured_outputs.model_dump(by_alias=True))
        biases = {_token_id(key): bias for key, bias in (self.logit_bias or {}).items()}
        own = {"logit_bias": biases, "stop": self.stop or None, "structured_outputs": structure}
        return super().sampling() | own


_Body = TypeVar("_Body", bound=OpenAiRequest)


class OpenAiReply(Reply[_Body]):
    """The envelope around a completion's choices."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: _Body, handle: RequestHandle) -> None:
        super().__init__(body, handle)
        self._head = {"id": self.new_id(self.id_prefix), "created": handle.stamp.created}
        self._head["model"] = handle.model

    def end(self) -> Iterator[Json | str]:
        if self.body.stream_options.include_usage:
            yield self._chunk() | {"usage": self._usage()}
        yield "[DONE]"

    def fail(self, error: ApiError) -> Json:
        return {"error": error.body()["error"]}

    def _chunk(self, *choices: Json) -> Json:
        return {**self._head, "object": self.chunk_object, "choices": list(choices)}

    def _complete(self, choices: Iterable[Json]) -> Json:
        lazy = LazyList([choice] for choice in choices)
        return {**self._head, "object": self.whole_object, "choices": lazy, "usage": self._usage()}

    def _usage(self) -> Json:
        prompt, cached, reply = self.handle.usage()
        return {
            "prompt_tokens": prompt,
            "completion_tokens": reply,
            "total_tokens": prompt + reply,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


def top_logprobs(scores: dict[int, Logprob], count: int) -> list[Logprob]:
    return sorted((s for s in scores.values() if s.rank <= count), key=lambda score: score.rank)


def _token_id(key: str) -> int:
    if key.isascii() and key.isdigit() and len(key) < 10:
        return int(key)
    raise ApiError(400, f"logit_bias has {key[:40]!r}, which is no token id.", param="logit_bias")
