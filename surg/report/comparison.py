"""Lays out the result of `surg compare` as a table, in LaTeX, Markdown or CSV."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from surg.data.phantom import NAME as PHANTOM
from surg.errors import UserError
from surg.report.exports import csv_table, escape_latex, escape_markdown, latex_table
from surg.report.formatting import format_exact, is_number

MISSING = "-"
SMALLEST_P_SHOWN = 0.001

Result = Mapping[str, Any]  # what `surg compare --json` prints


@dataclass(frozen=True)
class Cell:
    text: str
    deviation: str | None = None  # follows a ±
    is_best: bool = False

    def __str__(self) -> str:
        return f"{self.text} ± {self.deviation}" if self.deviation else self.text


@dataclass(frozen=True)
class Column:
    title: str
    cells: list[Cell]


@dataclass(frozen=True)
class Table:
    """The table of `surg compare`: row names, summary scores, per-class scores and a caption."""

    labels: list[Column]
    summary: list[Column]
    classes: list[Column]
    caption: str

    @property
    def columns(self) -> list[Column]:
        return self.labels + self.summary + self.classes


def rows_of(columns: list[Column]) -> list[tuple[Cell, ...]]:
    return list(zip(*(column.cells for column in columns), strict=True))


def lay_out(result: Result) -> Table:
    rows = result["rows"]
    labels = [
        Column(title, [Cell(format_exact(value)) for value in values])
        for title, values in _labels(result).items()
    ]
    summary: list[Column] = []
    classes: list[Column] = []
    for column in result["columns"]:
        scores = [row["scores"][column["metric"]] for row in rows]
        group = classes if column["is_class"] else summary
        group.append(_score_column(column["title"], scores))
    tested, *others = summary
    summary = [tested, *_test_columns(rows)]
    if result["folds"]:
        pooled = [{"mean": row["pooled"], "std": None} for row in rows]
        summary.append(_score_column("Pooled", pooled))
    return Table(labels, summary + others, classes, _caption(result, tested.title))


def _labels(result: Result) -> dict[str, list[Any]]:
    """Return the columns that name the rows, by title."""
    rows = result["rows"]
    labels = {key: [row["params"][key] for row in rows] for key in result["vary"]}
    if rows[0]["variant"] is None:
        return labels
    return {"Variant": [row["variant"] for row in rows]} | labels


def _score_column(title: str, scores: list[dict[str, Any]]) -> Column:
    """Return a column of means. All that show the highest figure are marked as best."""
    means = [score["mean"] for score in scores if score["mean"] is not None]
    best = f"{max(means):.2f}" if len(means) > 1 else None
    cells = []
    for score in scores:
        text = MISSING if score["mean"] is None else f"{score['mean']:.2f}"
        deviation = None if score["std"] is None else f"{score['std']:.2f}"
        cells.append(Cell(text, deviation, is_best=text == best))
    return Column(title, cells)


def _test_columns(rows: list[dict[str, Any]]) -> list[Column]:
    """Return the differences from the first row, and their p-values, if any row has them."""
    formats: list[tuple[str, str, Callable[[float], str]]] = [
        ("Diff.", "difference", "{:+z.2f}".format),
        ("p", "p_value", _format_p_value),
    ]
    return [
        Column(title, [Cell(MISSING if row[key] is None else as_text(row[key])) for row in rows])
        for title, key, as_text in formats
        if any(row[key] is not None for row in rows)
    ]


def _format_p_value(p_value: float) -> str:
    return f"<{SMALLEST_P_SHOWN}" if p_value < SMALLEST_P_SHOWN else f"{p_value:.3f}"


def _caption(result: Result, tested: str) -> str:
    data = "the phantom's generated frames" if result["data"] == PHANTOM else result["data"]
    split = "validation" if result["split"] == "val" else "test"
    seed_count = len(result["seeds"])
    if result["folds"]:
        each = f", each averaged over {seed_count} seeds" if seed_count > 1 else ""
        sentences = [
            f"Cross-validation on {data}: mean and standard deviation of {result['folds']} "
            f"folds{each}.",
            f"Pooled is the {tested} of all folds' videos together.",
        ]
    else:
        spread = f"mean and standard deviation of {seed_count} seeds"
        sentences = [f"On the {split} split of {data}: {spread if seed_count > 1 else 'one seed'}."]
    if classes := [column["metric"] for column in result["columns"] if column["is_class"]]:
        averaged = ", averaged over frames" if classes[0].startswith("class_iou/") else ""
        sentences.append(f"Each class shows its IoU{averaged}.")
    if any(row["difference"] is not None for row in result["rows"]):
        sentences.append(f"Diff. is the {tested} minus the first row's.")
    if any(row["p_value"] is not None for row in result["rows"]):
        correction = ", with Nadeau and Bengio's correction" if result["folds"] else ""
        sentences.append(f"Its p is from a two-sided paired t-test{correction}.")
    if result["failed"]:
        sentences.append("A variant with a failed run has no scores.")
    return " ".join(sentences)


def as_latex(result: Result) -> bytes:
    def format_cell(cell: Cell) -> str:
        text = escape_latex(cell.text)
        if cell.is_best:
            text = rf"\textbf{{{text}}}"
        return rf"{text}\,{{\scriptsize$\pm$\,{cell.deviation}}}" if cell.deviation else text

    table = lay_out(result)
    header = [column.title for column in table.columns]
    body = [list(map(format_cell, row)) for row in rows_of(table.columns)]
    return latex_table(header, body, table.caption, label_count=len(table.labels), shrink=True)


def as_markdown(result: Result) -> bytes:
    def format_cell(cell: Cell) -> str:
        text = escape_markdown(str(cell))
        return f"**{text}**" if cell.is_best else text

    table = lay_out(result)
    header = [escape_markdown(column.title) for column in table.columns]
    alignment = ["---"] * len(table.labels) + ["---:"] * len(table.summary + table.classes)
    body = [list(map(format_cell, row)) for row in rows_of(table.columns)]
    lines = [f"| {' | '.join(row)} |" for row in [header, alignment, *body]]
    return "\n".join([*lines, "", escape_markdown(table.caption), ""]).encode("utf-8")


def as_csv(result: Result) -> bytes:
    """Return the unrounded figures, with a column for each mean, deviation, seed and fold."""
    rows = result["rows"]
    columns = {
        title: [value if is_number(value) else format_exact(value) for value in values]
        for title, values in _labels(result).items()
    }
    for column in result["columns"]:
        metric = column["metric"]
        for statistic in ("mean", "std"):
            columns[f"{metric} {statistic}"] = [row["scores"][metric][statistic] for row in rows]
    tested = result["metric"]
    for key in ["difference", "p_value", *(["pooled"] if result["folds"] else [])]:
        columns[f"{tested} {key}"] = [row[key] for row in rows]
    folds = [f"fold {fold}" for fold in range(result["folds"] or 0)]
    for index, sample in enumerate(folds or [f"seed {seed}" for seed in result["seeds"]]):
        columns[f"{tested} {sample}"] = [row["values"][index] for row in rows]
    return csv_table(columns)


EXPORTERS = {".tex": as_latex, ".md": as_markdown, ".csv": as_csv}


def exporter_for(path: Path) -> Callable[[Result], bytes]:
    """Return the function that makes the content of a file with this suffix."""
    if path.suffix.lower() not in EXPORTERS:
        raise UserError(f"--out {path}: the name must end in .tex, .md or .csv.")
    return EXPORTERS[path.suffix.lower()]
