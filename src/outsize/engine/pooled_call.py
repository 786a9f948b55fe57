"""A call for several embeddings or scores: its inputs, and its results in their order."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from outsize.engine.engine import Engine
from outsize.engine.pooler import PooledInput, Pooler, PoolingOptions, Text
from outsize.engine.pooling import unit
from outsize.engine.request import Request
from outsize.errors import InputError


def pooler_of(engine: Engine) -> Pooler:
    if not engine.pooler:
        raise InputError(
            f"{engine.planner.files.source.name} only generates text. Use a model that "
            "sentence-transformers can load: see docs/embeddings.md."
        )
    return engine.pooler


def embedding_inputs(
    engine: Engine, texts: Sequence[Text], options: PoolingOptions
) -> Iterator[PooledInput]:
    pooler = pooler_of(engine)
    return (pooler.embedding(text, options) for text in texts)


def vector(request: Request) -> np.ndarray:
    assert request.pooling
    assert request.pooling.result is not None
    return request.pooling.result


class Scoring:
    """A reranker reads each pair together. An embedding model gives the cosine of its two texts,
    and reads each query once."""

    def __init__(
        self, engine: Engine, pairs: Sequence[tuple[str, str]], options: PoolingOptions
    ) -> None:
        self._pooler, self._pairs, self._options = pooler_of(engine), pairs, options
        self._queries = [] if self._pooler.scores else list(dict.fromkeys(x for x, _ in pairs))

    def inputs(self) -> Iterator[PooledInput]:
        pooler = self._pooler
        if pooler.scores:
            yield from (pooler.pair(*pair, self._options) for pair in self._pairs)
        else:
            of_query, of_document = pooler.sides(self._options)
            yield from (pooler.embedding(document, of_document) for _, document in self._pairs)
            yield from (pooler.embedding(query, of_query) for query in self._queries)

    def scores(self, requests: Sequence[Request]) -> list[float]:
        """One for each pair, from the finished requests of its inputs."""
        vectors, count = list(map(vector, requests)), len(self._pairs)
        if self._pooler.scores:
            return [float(each[0]) for each in vectors]
        units = [unit(each.astype(np.float64)) for each in vectors]
        queries = dict(zip(self._queries, units[count:], strict=True))
        pairs = zip(self._pairs, units[:count], strict=True)
        return [math.fsum((queries[query] * own).tolist()) for (query, _), own in pairs]
