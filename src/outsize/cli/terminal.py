"""Printing text that came from a model or a user, without letting it drive the terminal."""

import logging
import re
import sys

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def harmless(text: str) -> str:
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def notice(text: str) -> None:
    print(harmless(text), file=sys.stderr, flush=True)


def write_reply(text: str) -> None:
    """A file or pipe gets the exact text, as UTF-8."""
    if sys.stdout.isatty():
        data = harmless(text.replace("\r", "")).encode(sys.stdout.encoding, "replace")
    else:
        data = text.encode()
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def print_table(rows: list[list[str]]) -> None:
    rows = [[harmless(cell).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


class NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        notice(self.format(record))
