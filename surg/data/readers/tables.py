"""Reads CSV files as spreadsheets save them, and writes ones that are safe to open in them."""

import csv
import io
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path

from surg.data.checks.findings import BadFile, Findings
from surg.data.names import name_key
from surg.data.readers.files import read_text

DELIMITERS = ",;\t|"
MAX_ROWS_ABOVE_HEADER = 50
# A spreadsheet evaluates a cell that starts with one of these, even after spaces.
FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")

TableRow = tuple[int, dict[str, str]]  # a line's number, and its cells by column


def escape_formula(cell: object) -> object:
    """Put a quote before text that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell


class TableWriter:
    """Writes a CSV file row by row. It escapes formulas, and writes NaN as an empty cell."""

    def __init__(self, path: Path, header: Sequence[str]) -> None:
        # A cell may hold a file name, which need not be valid Unicode.
        self._file = path.open("w", encoding="utf-8", errors="backslashreplace", newline="")
        self._writer = csv.writer(self._file)
        self.add(header)

    def add(self, row: Sequence[object]) -> None:
        self._writer.writerow(map(self._format_cell, row))

    def close(self) -> None:
        self._file.close()

    @staticmethod
    def _format_cell(value: object) -> object:
        if isinstance(value, float):
            return "" if math.isnan(value) else f"{value:.6g}"
        return escape_formula(value)


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with closing(TableWriter(path, header)) as table:
        for row in rows:
            table.add(row)


def read_table(
    path: Path, columns: Mapping[str, Sequence[str]], required: Sequence[str], findings: Findings
) -> list[TableRow]:
    """Return the rows of a CSV file, after finding its delimiter and its header row.

    Args:
        columns: The columns to read, each with the other headings that it may have. Rows leave
            out those that the file lacks.
        required: The columns by which the header row is recognised.
    """
    text = read_text(path)
    column_by_heading = {
        name_key(heading): name
        for name, headings in columns.items()
        for heading in (name, *headings)
    }
    for delimiter in DELIMITERS:
        lines = _split_lines(path, text, delimiter)
        for _, header in islice(lines, MAX_ROWS_ABOVE_HEADER):
            names = [column_by_heading.get(name_key(cell.lstrip("#"))) for cell in header]
            if set(required) <= set(names):
                positions = _column_positions(path, header, names)
                return list(_data_rows(path, lines, header, positions, findings))
    wanted = " and ".join(f"'{name}'" for name in required)
    first = next((line.strip()[:80] for line in text.splitlines() if line.strip()), None)
    found = f"It starts with {first!r}." if first else "It is empty."
    raise BadFile(path, f"needs a header row that names {wanted}. {found}")


def _split_lines(path: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells of each row that is not blank."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    start = 1
    try:
        for row in reader:
            cells = [cell.strip().strip("\ufeff\u200b") for cell in row]
            if any(cells):
                yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise BadFile(path, f"line {start} is not CSV ({error}). Check its quotes.") from error


def _column_positions(path: Path, header: list[str], names: list[str | None]) -> dict[str, int]:
    """Return each column's position. An exact heading wins over an alternative one."""
    positions = {}
    for name in filter(None, names):
        matching = [position for position, other in enumerate(names) if other == name]
        exact = [position for position in matching if name_key(header[position]) == name]
        best = exact or matching
        if len(best) > 1:
            headings = " and ".join(f"'{header[position]}'" for position in matching)
            raise BadFile(path, f"columns {headings} both give the {name}. Remove one of them.")
        positions[name] = best[0]
    return positions


def _data_rows(
    path: Path,
    lines: Iterator[tuple[int, list[str]]],
    header: list[str],
    positions: dict[str, int],
    findings: Findings,
) -> Iterator[TableRow]:
    for line, cells in lines:
        if cells == header:  # tables that were pasted together
            continue
        if cells[0].startswith("#") and not any(cells[1:]):  # a comment
            continue
        cells += [""] * (len(header) - len(cells))
        row = {name: cells[position] for name, position in positions.items()}
        if any(cells[len(header) :]):
            findings.problem(
                path,
                f"line {line} has more cells than the header. Quote cells that hold the separator.",
            )
        elif any(re.search(r"[\r\n]", cell) for cell in row.values()):
            findings.problem(path, f"line {line} has a line break in a cell. Check its quotes.")
        else:
            yield line, row


def parse_whole_number(cell: str) -> int | None:
    """Return the whole number in a cell, or None. Spreadsheets may write 3 as 3.0 or 3,00."""
    match = re.fullmatch(r"\+?([0-9]{1,9})(?:[.,]0{1,2})?", cell)
    return int(match[1]) if match else None
