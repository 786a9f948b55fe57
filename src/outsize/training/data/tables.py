"""Rows of CSV, TSV, plain text and spreadsheets."""

import csv
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from outsize.errors import InputError, brief
from outsize.reporting.progress import log
from outsize.system.sizes import MIB, format_size
from outsize.training.data.cells import TableRow
from outsize.training.data.header import SEARCHED_ROWS, Header
from outsize.training.data.text_files import MAX_ROW_CHARS, Rows, bounded_lines, open_text

MAX_WORKBOOK_BYTES = 512 * MIB  # Unpacked. A sheet is read whole.
MAX_SHEET_CELLS = 20_000_000  # Empty ones too, up to the last that is used.
_SEPARATORS = ",;\t|"
_QUOTED = re.compile(r'"[^"]*"')
_TSV_CELL = r'(?:"(?:[^"]|"")*+"|[^"\t]*+)'
_WELL_QUOTED = re.compile(rf"{_TSV_CELL}(?:\t{_TSV_CELL})*+")
_UNIT = re.compile(r"-+|[(\[][\w%/$ ]{1,12}[)\]]")
_FOOTER = re.compile(r"(?:(?:Grand )?Totals?|TOTALS?|Sum):?(?:\n[\d\s.,%+E-]+)+|```")
_ZIP_ERRORS = zipfile.BadZipFile, zlib.error, OSError, EOFError, RuntimeError
_SHEET_END = re.compile(rb'<dimension ref="\w+:([A-Z]{1,3})(\d{1,8})"')

Cells = Iterable[tuple[str, list[str]]]  # Where each row is, and its cells.


def csv_rows(path: Path, header: Header) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    with open_text(path) as file:
        lines = bounded_lines(file, path)
        head = list(_head(lines))
        start = header.find([_loose_cells(line, path) for line in head])
        if start is None:
            return
        separator = _separator(head[start], path)
        bare = separator == "\t" and path.is_file() and _has_bare_quotes(path, start)
        reader = csv.reader(
            chain(head[start:], lines),
            delimiter=separator,
            skipinitialspace=f"{separator} " in head[start],
            quoting=csv.QUOTE_NONE if bare else csv.QUOTE_MINIMAL,
            strict=True,
        )

        def cells() -> Cells:
            line = start + 1
            try:
                for row in reader:
                    yield f"{path}, line {line}", row
                    line = start + reader.line_num + 1
            except csv.Error as error:
                raise InputError(
                    f"{path}, line {line}: this is not valid CSV ({error}). Check its quotes."
                ) from error

        yield from _named(cells())


def text_rows(path: Path, header: Header) -> Rows:
    """A table if it has a header with tabs, as Excel's text has. Otherwise, a row for each line."""
    with open_text(path) as file:
        lines = bounded_lines(file, path)
        head = list(_head(lines))
        counts = [header.count(line.split("\t")) * ("\t" in line) for line in head]
        if counts and (counts[0] or max(counts) > 1):
            yield from csv_rows(path, header)
            return
        for number, line in enumerate(chain(head, lines), 1):
            if line.strip():
                yield f"{path}, line {number}", {"text": line.removesuffix("\n")}


def workbook_rows(path: Path, header: Header, sheet: str | None = None) -> Rows:
    """The rows of `sheet`, or of the one visible sheet that has a header."""
    import python_calamine as calamine

    try:
        _check_size(path)
        with path.open("rb") as file, calamine.CalamineWorkbook.from_filelike(file) as book:
            names = [
                each.name
                for each in book.sheets_metadata
                if each.typ == calamine.SheetTypeEnum.WorkSheet
                and (each.visible == calamine.SheetVisibleEnum.Visible or each.name == sheet)
            ]
            if sheet is not None and sheet not in names:
                raise InputError(f"{path} has no sheet {sheet}, only {', '.join(names)}.")

            def table(name: str) -> Iterator[tuple[str, list[str]]]:
                content = book.get_sheet_by_name(name)
                rows = enumerate(content.iter_rows() if content.height else (), 1)
                cells = ((f"{path}:{name}, row {n}", list(map(_as_text, row))) for n, row in rows)
                filled = ((place, row) for place, row in cells if any(row))
                head = list(islice(filled, SEARCHED_ROWS))
                return chain(head[header.find([row for _, row in head]) :], filled)

            if sheet is None and names[1:]:
                counts = {name: header.count(next(table(name), ("", []))[1]) for name in names}
                names = [name for name in names if counts[name] == max(counts.values())]
                if names[1:] and counts[names[0]]:
                    raise InputError(
                        f"{path} has rows in several sheets: {', '.join(names)}. Name each that "
                        f"you want, like {path}:{names[0]}."
                    )
            if names:
                yield from _named(table(sheet or names[0]))
    except (calamine.CalamineError, *_ZIP_ERRORS) as error:
        raise InputError(f"Cannot read {path} as a spreadsheet: {brief(error)}.") from error


def _check_size(path: Path) -> None:
    size, cells = path.stat().st_size, 0
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            parts = [part for part in archive.infolist() if "/media/" not in part.filename]
            size = sum(part.file_size for part in parts)
            for part in (part for part in parts if part.filename.startswith("xl/worksheets/")):
                with archive.open(part) as file:
                    if end := _SHEET_END.search(file.read(4096)):
                        width = sum((c - 64) * 26**n for n, c in enumerate(reversed(end[1])))
                        cells = max(cells, width * int(end[2]))
    if size > MAX_WORKBOOK_BYTES or cells > MAX_SHEET_CELLS:
        raise InputError(
            f"{path} is over a workbook's limits of {format_size(MAX_WORKBOOK_BYTES)} unpacked and "
            f"{MAX_SHEET_CELLS:,} cells a sheet. Save it as CSV, or delete any far-off cells."
        )


def _as_text(cell: Any) -> str:
    """A sheet has only one kind of number, so 12 is stored as 12.0."""
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() and abs(cell) < 1e16 else f"{cell:.15g}"
    return str(cell).replace("\r\n", "\n")


def _named(table: Cells) -> Rows:
    """The rows under the first, without what a sheet has around its data: units and totals."""
    rows = ((place, cells) for place, cells in table if any(map(str.strip, cells)))
    place, names = next(rows, ("", []))
    named = [name for name in names if name.strip()]
    if len(set(named)) < len(named):
        raise InputError(f"{place}: the header names a column twice. Rename one.")
    following, is_first = next(rows, None), True
    while following:
        (place, cells), following = following, next(rows, None)
        filled = [cell.strip() for cell in cells if cell.strip()]
        is_units = is_first and len(named) > 1 and all(map(_UNIT.fullmatch, filled))
        is_units &= len(filled) < len(named) or set(filled) == {"-"}
        is_first = False
        if is_units or (not following and _FOOTER.fullmatch("\n".join(filled))):
            log.warning("%s is left out, since it looks like units or totals.", place)
        elif any(map(str.strip, cells[len(names) :] + names[len(cells) :])):
            raise InputError(
                f"{place}: the row has {len(cells)} cells, but the header has {len(names)}. Put "
                "quotes round any cell that holds the separator or a line break."
            )
        elif len(named) == 1 or [cell.lstrip("\ufeff") for cell in cells] != names:  # Joined files.
            pairs = zip(names, cells, strict=False)
            yield place, TableRow(pair for pair in pairs if pair[0].strip())


def _head(lines: Iterator[str]) -> Iterator[str]:
    """The lines among which a header is looked for."""
    filled = 0
    for line in lines:
        yield line
        filled += bool(line.strip(f'{_SEPARATORS} "\n'))
        if filled == SEARCHED_ROWS or (len(line) > MIB and filled):
            return


def _separator(line: str, path: Path) -> str:
    """The commonest outside quotes. With one column there is none, and the name decides."""
    order = "\t" * (".tsv" in path.name.lower()) + _SEPARATORS
    return max(order, key=_QUOTED.sub("", line).count)


def _loose_cells(line: str, path: Path) -> list[str]:
    if line.lower().lstrip('"').startswith("sep="):
        return []
    return next(csv.reader([line.removesuffix("\n")], delimiter=_separator(line, path)), [])


def _has_bare_quotes(path: Path, start: int) -> bool:
    """Whether a TSV's quotes are text: they break CSV's rules, and each line is a whole row."""
    with open_text(path) as file:
        lines = (line.removesuffix("\n") for line in islice(bounded_lines(file, path), start, None))
        first = next(lines)
        least, most = first.rstrip().count("\t"), first.count("\t")
        bare, inside, tabs = False, False, 0  # The last two are as CSV's rules would have it.
        for line in filter(str.strip, lines):
            if line.count("\t") < least or line.rstrip().count("\t") > most:
                return False
            opening, inside = '"' * inside, inside != bool(line.count('"') % 2)
            closed = opening + line + '"' * inside
            tabs += _QUOTED.sub("", closed).count("\t")
            bare = bare or not _WELL_QUOTED.fullmatch(closed) or (tabs < least and not inside)
            tabs *= inside
        return '"' not in first and (bare or inside)
