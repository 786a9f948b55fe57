"""The routes that take steps of a model, and the way from a body to its reply."""

from collections.abc import Callable
from typing import Any

from outsize.server.budget import Account
from outsize.server.fields import GenerationRequest, ModelRequest, PooledRequest
from outsize.server.protocols import embeddings, ollama
from outsize.server.protocols.chat import ChatReply, ChatRequest
from outsize.server.protocols.completions import CompletionReply, CompletionRequest
from outsize.server.protocols.messages import MessagesReply, MessagesRequest
from outsize.server.protocols.responses import ResponsesReply, ResponsesRequest
from outsize.server.replies import Reply
from outsize.server.served import ServedModels

Protocol = tuple[type[ModelRequest], type[Reply[Any]]]
_RERANK = embeddings.RerankRequest, embeddings.RerankReply
PROTOCOLS: dict[str, Protocol] = {
    "/v1/chat/completions": (ChatRequest, ChatReply),
    "/v1/completions": (CompletionRequest, CompletionReply),
    "/v1/responses": (ResponsesRequest, ResponsesReply),
    "/v1/messages": (MessagesRequest, MessagesReply),
    "/v1/embeddings": (embeddings.EmbeddingRequest, embeddings.EmbeddingReply),
    "/v1/rerank": _RERANK,
    "/v2/rerank": _RERANK,
    "/rerank": _RERANK,
}
OLLAMA_PROTOCOLS: dict[str, Protocol] = {
    "/api/chat": (ollama.OllamaChatRequest, ollama.OllamaChatReply),
    "/api/generate": (ollama.OllamaGenerateRequest, ollama.OllamaGenerateReply),
    "/api/embed": (ollama.OllamaEmbedRequest, ollama.OllamaEmbedReply),
    "/api/embeddings": (ollama.OllamaEmbeddingRequest, ollama.OllamaEmbeddingReply),
}


def prepare_reply(
    served: ServedModels,
    protocol: Protocol,
    given: Any,
    account: Account,
    check_size: Callable[[int], None],
) -> Reply[Any]:
    """Any refusal comes from here. The reply's handle is yet to be opened."""
    body_type, reply_type = protocol
    body = body_type.model_validate(given)
    check_size(body.choices)
    body.model = body.model or served.default_name(body.capability)
    processor = served.find(body.model)
    body.recall(account)
    if isinstance(body, PooledRequest):
        handle = processor.prepare_pooled(body, account)
    else:
        assert isinstance(body, GenerationRequest)
        handle = processor.prepare(body, account)
    handle.stamp = account.stamp
    return reply_type(body, handle)
