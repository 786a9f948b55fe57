"""The rows of a file in OpenAI's batch format."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from outsize.errors import InputError
from outsize.server.calls import PROTOCOLS
from outsize.training.data.header import Header
from outsize.training.data.text_files import json_rows

_KEYS = "custom_id", "method", "url", "body"
_EXAMPLE = '{"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": {...}}'


class Row(NamedTuple):
    """A request. Its id and its body are in JSON."""

    custom_id: str
    url: str
    body: str


def read_rows(path: Path) -> Iterator[tuple[str, Row]]:
    """Each with its place. What is wrong within a body is that request's own error, later."""
    for place, given in json_rows(path, Header(_KEYS)):
        try:
            yield place, _row(given)
        except InputError as error:
            raise InputError(f"{place}: {error}") from None


def _row(given: Any) -> Row:
    row = {key.strip().lower(): x for key, x in given.items()} if isinstance(given, dict) else {}
    if type(row.get("custom_id")) not in (str, int) or not isinstance(row.get("body"), dict):
        raise InputError(f"each row must be like {_EXAMPLE}.")
    if others := sorted(row.keys() - {*_KEYS}):
        raise InputError(f"{others[0][:60]!r} is not part of a request. Remove it.")
    if str(row.get("method", "POST")).strip().upper() != "POST":
        raise InputError("method must be POST.")
    url = "/" + str(row.get("url")).strip().strip("/").lower()
    if not (url := next((each for each in (url, f"/v1{url}") if each in PROTOCOLS), "")):
        raise InputError(f"url must be one of {', '.join(PROTOCOLS)}.")
    return Row(json.dumps(row["custom_id"]), url, json.dumps(row["body"]))
