"""What calls give back, from their finished requests."""

from collections.abc import Sequence
from dataclasses import dataclass

from outsize.engine.outputs import CompletionOutput, RequestOutput
from outsize.engine.pooled_call import Scoring, vector
from outsize.engine.request import Request
from outsize.engine.scores import unpacked


@dataclass
class EmbeddingOutput:
    """A text's vector."""

    embedding: list[float]


@dataclass
class EmbeddingRequestOutput:
    """A text, as the model read it, and its embedding."""

    request_id: str
    prompt_token_ids: list[int]
    outputs: EmbeddingOutput


@dataclass
class ScoringOutput:
    """How well a document answers a query. Higher is better."""

    score: float


@dataclass
class ScoringRequestOutput:
    """A pair, or for an embedding model its document, and its score."""

    request_id: str
    prompt_token_ids: list[int]
    outputs: ScoringOutput


def replies(requests: Sequence[Request]) -> list[RequestOutput]:
    for result in (request.result for request in requests):
        if result.prompt_logprobs:
            result.prompt_logprobs = [x and unpacked(x) for x in result.prompt_logprobs]
        for output in result.outputs:
            with_plain_scores(output)
    return [request.result for request in requests]


def with_plain_scores(output: CompletionOutput) -> CompletionOutput:
    """As dicts, which can be pickled."""
    output.logprobs = output.logprobs and [unpacked(scores) for scores in output.logprobs]
    return output


def embeddings(requests: Sequence[Request]) -> list[EmbeddingRequestOutput]:
    return [
        EmbeddingRequestOutput(*_head(each), EmbeddingOutput(vector(each).tolist()))
        for each in requests
    ]


def scores(scoring: Scoring, requests: Sequence[Request]) -> list[ScoringRequestOutput]:
    pairs = zip(requests, scoring.scores(requests), strict=False)
    return [ScoringRequestOutput(*_head(each), ScoringOutput(score)) for each, score in pairs]


def _head(request: Request) -> tuple[str, list[int]]:
    return request.result.request_id, request.result.prompt_token_ids
