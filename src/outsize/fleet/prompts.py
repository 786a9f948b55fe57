"""Hashes a body's prompt for the router, as text, so that the ingress needs no tokenizer."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import xxhash

from outsize.fleet.routing import BLOCK_TOKENS, RoutedRequest
from outsize.server.response_store import StoredTurn

TOKEN_BYTES = 4  # About what a token spells.
_PARTS = (
    "tools",
    "system",
    "instructions",
    "messages",
    "input",
    "prompt",
)  # As templates order them.
_IMAGE_TOKENS, _LEAST_IMAGE_CHARS = 512, 2048


def routed(body: Any, earlier: Sequence[StoredTurn]) -> RoutedRequest:
    """For any body, even one that its replica will refuse."""
    if not isinstance(body, dict):
        return RoutedRequest()
    model = body["model"] if isinstance(body.get("model"), str) else None
    parts = {name: body.get(name) for name in _PARTS}
    if isinstance(parts["input"], str):  # As it will be stored.
        parts["input"] = [{"role": "user", "content": parts["input"]}]
    parts["input"] = [[json.loads(x) for turn in earlier for x in turn.items], parts["input"]]
    text, size = b"".join(_leaves(parts)), BLOCK_TOKENS * TOKEN_BYTES
    prefix, blocks = xxhash.xxh3_64(ascii(model).encode()), []
    for end in range(size, len(text) + 1, size):
        prefix.update(text[end - size : end])
        blocks.append(prefix.intdigest())
    return RoutedRequest(len(text) // TOKEN_BYTES, blocks, model)


def _leaves(value: Any) -> Iterator[bytes]:
    """Each about as long as its tokens would spell."""
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _leaves(each)
    elif isinstance(value, str):
        data = value.encode(errors="replace")
        is_image = len(data) >= _LEAST_IMAGE_CHARS and value.isascii() and " " not in value
        yield xxhash.xxh32_digest(data) * _IMAGE_TOKENS if is_image else data
    elif isinstance(value, int):  # A token's id.
        yield (value % 256**TOKEN_BYTES).to_bytes(TOKEN_BYTES)
