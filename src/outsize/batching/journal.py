"""A batch's results so far, in an SQLite file beside the output, and its queue of requests."""

import hashlib
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from outsize.batching.rows import Row
from outsize.errors import InputError, brief
from outsize.system.files import atomic_file

VERSION = 1
_TABLES = f"""
CREATE TABLE IF NOT EXISTS model (name TEXT);
CREATE TABLE IF NOT EXISTS results (digest BLOB PRIMARY KEY, line BLOB, failed INTEGER);
CREATE TEMP TABLE requests (
    place INTEGER PRIMARY KEY, custom_id TEXT UNIQUE, url TEXT, body TEXT, digest BLOB
);
CREATE TEMP TABLE prefixes (place INTEGER PRIMARY KEY, prefix BLOB);
PRAGMA user_version = {VERSION};
"""
_ROW = "custom_id, url, body"
_ANSWERED = "requests JOIN results USING (digest)"
_OPEN = "requests WHERE digest NOT IN (SELECT digest FROM results)"


class Journal:
    """A result is found by its whole request, so one whose row has been changed is made again.
    All else is in temporary tables, which keep a large file out of memory."""

    def __init__(self, database: sqlite3.Connection, path: Path) -> None:
        self._database, self._path, self._run = database, path, database.execute
        self._run("PRAGMA locking_mode = EXCLUSIVE")
        if (version := self._run("PRAGMA user_version").fetchone()[0]) > VERSION:
            raise InputError(f"{path} is of format {version}. Resume it with a newer Outsize.")
        self._run("PRAGMA journal_mode = WAL")
        self._run("PRAGMA synchronous = NORMAL")
        database.executescript(_TABLES)

    def take_in(self, rows: Iterable[tuple[str, Row]]) -> None:
        self._run("BEGIN")
        for place, row in rows:
            try:
                self._run("INSERT INTO requests VALUES (NULL, ?, ?, ?, ?)", (*row, _digest(row)))
            except sqlite3.IntegrityError:
                message = f"the custom_id {row.custom_id[:80]} comes twice. Make each one unique."
                raise InputError(f"{place}: {message}") from None
        self._run("COMMIT")

    def check_model(self, name: str) -> None:
        known = self._run("SELECT name FROM model").fetchone()
        if known and known[0] != name and self._count("results"):
            raise InputError(
                f"{self._path} has results of {known[0]}. Resume with that, or remove the file."
            )
        self._run("DELETE FROM model")
        self._run("INSERT INTO model VALUES (?)", [name])

    @property
    def total(self) -> int:
        return self._count("requests")

    @property
    def answered(self) -> int:
        return self._count(_ANSWERED)

    @property
    def failed(self) -> int:
        return self._count(f"{_ANSWERED} WHERE failed")

    @property
    def is_empty(self) -> bool:
        return not self._count("results")

    def unanswered(self) -> Iterator[tuple[int, Row]]:
        for place, *row in self._run(f"SELECT place, {_ROW} FROM {_OPEN}"):
            yield place, Row(*row)

    def set_prefix(self, place: int, prefix: bytes) -> None:
        self._run("INSERT INTO prefixes VALUES (?, ?)", (place, prefix))

    def by_prefix(self) -> Iterator[Row]:
        self._run("CREATE TEMP TABLE queue AS SELECT place FROM prefixes ORDER BY prefix, place")
        rows = f"SELECT {_ROW} FROM queue CROSS JOIN requests USING (place) ORDER BY queue.rowid"
        return map(Row._make, self._run(rows))

    def record(self, row: Row, line: bytes, failed: bool) -> None:
        self._run("INSERT INTO results VALUES (?, ?, ?)", (_digest(row), line, failed))

    def write(self, out: Path) -> None:
        """In the order of the requests."""
        with atomic_file(out) as file:
            for (line,) in self._run(f"SELECT line FROM {_ANSWERED} ORDER BY place"):
                file.write(line + b"\n")

    def _count(self, rows: str) -> int:
        return int(self._run(f"SELECT count(*) FROM {rows}").fetchone()[0])


@contextmanager
def open_journal(out: Path) -> Iterator[Journal]:
    """Its file stays only if the work is cut off, and it has results."""
    path, stays = out.with_name(f"{out.name}.partial"), True
    if out.exists() and not (path.exists() and out.is_file()):
        raise InputError(f"{out} is there already. Choose another --out, or remove it.")
    out.parent.mkdir(parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(path, timeout=0, isolation_level=None)) as database:
            journal = Journal(database, path)
            try:
                yield journal
                stays = False
            finally:
                stays = stays and not journal.is_empty
    except sqlite3.Error as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise InputError(f"Another process is writing {out}. Choose another --out.") from None
        raise InputError(
            f"Cannot use {path}: {brief(error)}. Check the drive, or remove it to start afresh."
        ) from error
    finally:
        if not stays:
            path.unlink()


def _digest(row: Row) -> bytes:
    return hashlib.sha256("\n".join(row).encode()).digest()
