"""Where the command writes: replies to standard output, and all else to standard error."""

import json
import logging
import os
import sys
from typing import Any

from outsize.reporting.terminal import harmless, table


def notice(text: str) -> None:
    """Work goes on when nobody reads any more, as after `| head` or a hang-up."""
    try:
        print(harmless(text), file=sys.stderr, flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def write_reply(text: str) -> None:
    """A file or pipe gets the exact text, as UTF-8."""
    if sys.stdout.isatty():
        data = harmless(text.replace("\r", "")).encode(sys.stdout.encoding, "replace")
    else:
        data = text.encode()
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def print_report(report: dict[str, Any], tables: list[list[list[str]]], as_json: bool) -> None:
    print(json.dumps(report, indent=2) if as_json else "\n\n".join(map(table, tables)))


class NoticeHandler(logging.Handler):
    """Prints the log's records as notices."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm  # Here, so that `--help` does not wait for it.

        with tqdm.external_write_mode(sys.stderr):  # Keeps any bar below the line.
            notice(self.format(record))
