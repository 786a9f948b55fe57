"""What OpenAI's chat and text completions share, with vLLM's extensions."""

import time
from collections.abc import Iterable, Iterator
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from outsize.engine.params import StructuredOutputsParams
from outsize.server.encoding import Json, LazyList
from outsize.server.errors import ApiError
from outsize.server.processor import PreparedRequest
from outsize.server.protocols.fields import (
    MAX_N,
    Body,
    Fields,
    Items,
    SchemaFormat,
    new_id,
    only_one,
)

HARMLESS = (
    "metadata",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
)
_AS_NAMED = {
    "n",
    "min_p",
    "min_tokens",
    "allowed_token_ids",
    "bad_words",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "stop_token_ids",
    "ignore_eos",
    "include_stop_str_in_output",
    "skip_special_tokens",
}


class StreamOptions(Fields):
    harmless = ("include_obfuscation",)
    include_usage: bool = False


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: SchemaFormat | None = None

    @property
    def flat(self) -> SchemaFormat:
        return (self.json_schema or SchemaFormat.model_validate({})).model_copy(
            update={"type": self.type}
        )


class Structured(Fields):
    schema_: Json | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Items[str] | None = None


class CompletionBody(Body):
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
    response_format: ResponseFormat | None = None
    structured_outputs: Structured | None = None
    stream_options: StreamOptions | None = None

    @property
    def choices(self) -> int:
        return self.n

    def sampling(self) -> Json:
        structure = self.response_format and self.response_format.flat.structure()
        only_one(response_format=structure, structured_outputs=self.structured_outputs)
        if self.structured_outputs:
            structure = StructuredOutputsParams(**self.structured_outputs.model_dump(by_alias=True))
        biases = {_token_id(key): bias for key, bias in (self.logit_bias or {}).items()}
        own = {"logit_bias": biases, "stop": self.stop or None, "structured_outputs": structure}
        return super().sampling() | self.model_dump(include=_AS_NAMED) | own


class CompletionReply:
    """The envelope around the choices."""

    def __init__(
        self, body: CompletionBody, job: PreparedRequest, prefix: str, kinds: tuple[str, str]
    ) -> None:
        self._job = job
        self._whole_kind, self._chunk_kind = kinds
        self._head = {"id": new_id(prefix), "created": int(time.time()), "model": job.model}
        self._include_usage = bool(body.stream_options and body.stream_options.include_usage)

    def end(self) -> Iterator[Json | str]:
        if self._include_usage:
            yield self._chunk() | {"usage": self._usage()}
        yield "[DONE]"

    def fail(self, error: ApiError) -> Json:
        return {"error": error.body()["error"]}

    def _chunk(self, *choices: Json) -> Json:
        return {**self._head, "object": self._chunk_kind, "choices": list(choices)}

    def _complete(self, choices: Iterable[Json]) -> Json:
        lazy = LazyList([choice] for choice in choices)
        return {**self._head, "object": self._whole_kind, "choices": lazy, "usage": self._usage()}

    def _usage(self) -> Json:
        job = self._job
        return {
            "prompt_tokens": job.prompt_tokens,
            "completion_tokens": job.reply_tokens,
            "total_tokens": job.prompt_tokens + job.reply_tokens,
            "prompt_tokens_details": {"cached_tokens": job.cached_tokens},
        }


def _token_id(key: str) -> int:
    if not (key.isascii() and key.isdigit() and len(key) < 10):
        raise ApiError(
            400, f"logit_bias has {key[:40]!r}, which is no token id.", param="logit_bias"
        )
    return int(key)
