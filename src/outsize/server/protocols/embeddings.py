"""`/v1/embeddings`, as OpenAI has it, and `/v1/rerank`, as Jina, Cohere and vLLM do."""

import base64
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from outsize.engine.engine import Engine
from outsize.engine.pooled_call import Scoring, embedding_inputs, vector
from outsize.engine.pooler import PooledInput, PoolingOptions, Text
from outsize.server.encoding import Json, LazyList
from outsize.server.errors import ApiError
from outsize.server.fields import Fields, PooledRequest
from outsize.server.replies import Reply

MAX_TEXTS = 2048


class PoolingFields(PooledRequest):
    """The fields of both routes. `truncate_prompt_tokens` is vLLM's."""

    harmless = ("user",)
    prompt_name: str | None = None
    prompt: str | None = None
    truncate: bool = True
    truncate_prompt_tokens: int = -1

    def options(self, dimensions: int | None = None) -> PoolingOptions:
        limit = self.truncate if self.truncate_prompt_tokens == -1 else self.truncate_prompt_tokens
        return PoolingOptions(self.prompt_name, self.prompt, dimensions, limit)


class EmbeddingRequest(PoolingFields):
    """The body of `/v1/embeddings`."""

    input: str | list[Any]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None

    @property
    def texts(self) -> Sequence[Text]:
        texts: list[Any] = [self.input] if isinstance(self.input, str) else self.input
        if (kinds := set(map(type, texts))) == {int}:
            return [texts]
        if kinds not in ({str}, {list}) or len(texts) > MAX_TEXTS:
            message = (
                f"input must be a text, token ids, or a list of up to {MAX_TEXTS:,} of either."
            )
            raise ApiError(400, message, param="input")
        return texts

    def inputs(self, engine: Engine) -> Iterable[PooledInput]:
        return embedding_inputs(engine, self.texts, self.options(self.dimensions))


class EmbeddingReply(Reply[EmbeddingRequest]):
    """A list of embeddings."""

    def whole(self) -> Json:
        data = LazyList([self._entry(index)] for index in range(len(self.handle.requests)))
        usage = dict.fromkeys(["prompt_tokens", "total_tokens"], self.handle.usage()[0])
        return {"object": "list", "model": self.handle.model, "data": data, "usage": usage}

    def _entry(self, index: int) -> Json:
        own, is_plain = vector(self.handle.requests[index]), self.body.encoding_format == "float"
        value = own.tolist() if is_plain else base64.b64encode(own.astype("<f4").data).decode()
        return {"object": "embedding", "index": index, "embedding": value}


class _Document(Fields):
    text: str


class RerankRequest(PoolingFields):
    """The body of `/v1/rerank`."""

    capability = "rerank"
    query: str
    documents: Annotated[
        list[str | _Document], Field(fail_fast=True, min_length=1, max_length=MAX_TEXTS)
    ]
    top_n: Annotated[int, Field(ge=0)] = 0  # 0 is all.
    return_documents: bool = True

    @property
    def texts(self) -> list[str]:
        return [each if isinstance(each, str) else each.text for each in self.documents]

    def scoring(self, engine: Engine) -> Scoring:
        return Scoring(engine, [(self.query, text) for text in self.texts], self.options())

    def inputs(self, engine: Engine) -> Iterable[PooledInput]:
        return self.scoring(engine).inputs()


class RerankReply(Reply[RerankRequest]):
    """The documents, best first."""

    def whole(self) -> Json:
        body, handle, texts = self.body, self.handle, self.body.texts
        scores = body.scoring(handle.engine).scores(handle.requests)
        order = sorted(range(len(texts)), key=lambda index: -scores[index])[: body.top_n or None]
        results: list[Json] = [{"index": n, "relevance_score": scores[n]} for n in order]
        for each in results if body.return_documents else ():
            each["document"] = {"text": texts[each["index"]]}
        usage = dict.fromkeys(["prompt_tokens", "total_tokens"], handle.usage()[0])
        return {
            "id": self.new_id("rerank-"),
            "model": handle.model,
            "results": results,
            "usage": usage,
        }
