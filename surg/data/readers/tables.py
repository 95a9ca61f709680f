"""CSV files, as spreadsheets save them."""

import csv
import io
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path

from surg.data.findings import BadFile, Findings
from surg.data.names import word_key
from surg.data.readers.files import read_text

DELIMITERS = ",;\t|"
MOST_ROWS_ABOVE_HEADER = 50
# A spreadsheet runs a cell that starts so, even after blanks.
FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")

Row = tuple[int, dict[str, str]]  # a line's number, and its cells by column


def never_a_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell


class TableWriter:
    """A CSV file in which no spreadsheet takes a name for a formula. NaN is an empty cell."""

    def __init__(self, path: Path, header: Sequence[str]) -> None:
        # A file's name need not be valid Unicode.
        self._file = path.open("w", encoding="utf-8", errors="backslashreplace", newline="")
        self._rows = csv.writer(self._file)
        self.add(header)

    def add(self, row: Sequence[object]) -> None:
        self._rows.writerow(map(self._cell, row))

    def close(self) -> None:
        self._file.close()

    @staticmethod
    def _cell(value: object) -> object:
        if isinstance(value, float):
            return "" if math.isnan(value) else f"{value:.6g}"
        return never_a_formula(value)


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with closing(TableWriter(path, header)) as table:
        for row in rows:
            table.add(row)


def read_table(
    path: Path, columns: Mapping[str, Sequence[str]], required: Sequence[str], findings: Findings
) -> list[Row]:
    """`columns` gives each column's accepted headings. Rows hold the columns that the file has."""
    text = read_text(path)
    by_heading = {word_key(heading): name for name in columns for heading in (name, *columns[name])}
    for delimiter in DELIMITERS:
        lines = _lines(path, text, delimiter)
        for _, header in islice(lines, MOST_ROWS_ABOVE_HEADER):
            names = [by_heading.get(word_key(cell.lstrip("#"))) for cell in header]
            if set(required) <= set(names):
                places = _places(path, header, names)
                return list(_rows(path, lines, header, places, findings))
    wanted = " and ".join(f"'{name}'" for name in required)
    first = next((line.strip()[:80] for line in text.splitlines() if line.strip()), None)
    found = f"It starts with {first!r}." if first else "It is empty."
    raise BadFile(path, f"needs a header row that names {wanted}. {found}")


def _lines(path: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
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


def _places(path: Path, header: list[str], names: list[str | None]) -> dict[str, int]:
    places = {}
    for name in filter(None, names):
        rivals = [place for place, other in enumerate(names) if other == name]
        exact = [place for place in rivals if word_key(header[place]) == name]
        if len(exact or rivals) > 1:
            headings = " and ".join(f"'{header[place]}'" for place in rivals)
            raise BadFile(path, f"columns {headings} both give the {name}. Remove one of them.")
        places[name] = (exact or rivals)[0]
    return places


def _rows(
    path: Path,
    lines: Iterator[tuple[int, list[str]]],
    header: list[str],
    places: dict[str, int],
    findings: Findings,
) -> Iterator[Row]:
    for line, cells in lines:
        if cells == header:  # tables that were pasted together
            continue
        if cells[0].startswith("#") and not any(cells[1:]):
            continue
        cells += [""] * (len(header) - len(cells))
        row = {name: cells[place] for name, place in places.items()}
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
    """Spreadsheets and pandas write 3 as 3.0, or as 3,00."""
    match = re.fullmatch(r"\+?([0-9]{1,9})(?:[.,]0{1,2})?", cell)
    return int(match[1]) if match else None
