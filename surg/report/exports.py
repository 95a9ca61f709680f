"""Exports a sweep's trials as an Arrow, CSV or Parquet table, and the best ones as LaTeX."""

import csv
import io
import re
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import pyarrow as pa

from surg.data.readers.tables import escape_formula
from surg.report.contents import TrialRow, TrialTable
from surg.report.formatting import format_exact, format_short, is_number

LATEX_TOP_TRIALS = 10
LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {character: f"{{{character}}}" for character in "[]"}  # or it is an optional argument
    | dict.fromkeys([*map(chr, range(32)), "\x7f"], " ")
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        '"': r"\texttt{\char34}",
    }
)


def trial_table(trials: TrialTable) -> pa.Table:
    """Return a table with a row per trial, and a column for each parameter and metric."""
    rows = trials.rows
    row_metrics = [row.metrics if row.state == "COMPLETE" else {} for row in rows]
    columns = {
        "number": pa.array([row.number for row in rows], pa.int64()),
        "state": pa.array([row.state for row in rows], pa.string()),
        "value": pa.array([metrics.get(trials.metric) for metrics in row_metrics], pa.float64()),
    }
    if trials.rerun_scores:
        means = {number: fmean(scores) for number, scores in trials.rerun_scores.items()}
        columns["confirmed_value"] = pa.array([means.get(row.number) for row in rows])
    if len(trials.objectives) > 1:
        columns["pareto"] = pa.array([row.number in trials.front for row in rows], pa.bool_())
    for key in trials.param_keys:
        columns[key] = _param_column([row.params.get(key) for row in rows])
    metric_names = dict.fromkeys(name for metrics in row_metrics for name in metrics)
    for name in metric_names:
        columns[name] = pa.array([metrics.get(name) for metrics in row_metrics], pa.float64())
    columns["seconds"] = pa.array([row.seconds for row in rows], pa.float64())
    columns["error"] = pa.array([row.error for row in rows], pa.string())
    return pa.table(columns)


def _param_column(values: Sequence[Any]) -> pa.Array:
    """Return numbers or booleans as such, and lists or choices of mixed types as text."""
    present = [value for value in values if value is not None]
    are_numbers = all(map(is_number, present))
    are_booleans = all(isinstance(value, bool) for value in present)
    if present and (are_numbers or are_booleans):
        return pa.array(values)
    texts = [None if value is None else format_exact(value) for value in values]
    return pa.array(texts, pa.string())


def as_parquet(trials: TrialTable) -> bytes:
    from pyarrow import parquet

    buffer = io.BytesIO()
    parquet.write_table(trial_table(trials), buffer)
    return buffer.getvalue()


def as_csv(trials: TrialTable) -> bytes:
    table = trial_table(trials)
    rows = zip(*table.to_pydict().values(), strict=True)
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    for row in [table.column_names, *rows]:
        writer.writerow(map(escape_formula, row))
    return buffer.getvalue().encode("utf-8")


def escape_latex(text: str) -> str:
    escaped = text.translate(LATEX_ESCAPES)
    return re.sub(r"([-',])(?=\1)", r"\1{}", escaped)  # or doubled marks become ligatures


def _latex_row(trials: TrialTable, row: TrialRow) -> str:
    cells = [str(row.number) if row.number else "0 (baseline)"]
    cells += [f"{row.metrics[metric]:.2f}" for metric in trials.objectives]
    if trials.rerun_scores:
        scores = trials.rerun_scores.get(row.number)
        cells.append(f"{fmean(scores):.2f}" if scores else "")
    cells += [format_short(row.params.get(key, "")) for key in trials.param_keys]
    cells = [escape_latex(cell) for cell in cells]
    if row.number == trials.winner:
        cells = [rf"\textbf{{{cell}}}" for cell in cells]
    return " & ".join(cells) + r" \\"


def as_latex(trials: TrialTable) -> bytes:
    """Return a LaTeX table of the best trials and the baseline, with the verdict as its caption."""
    header = ["Trial", *trials.objectives]
    if trials.rerun_scores:
        header.append("Confirmed")
    header += trials.param_keys
    always_shown = {0, trials.winner, *trials.front, *trials.rerun_scores}
    body = [
        _latex_row(trials, row)
        for rank, row in enumerate(trials.ranked)
        if rank < LATEX_TOP_TRIALS or row.number in always_shown
    ]
    verdicts = [comparison.text for comparison in trials.comparisons]
    data = "the phantom's generated frames" if trials.is_phantom else trials.dataset
    caption = " ".join([f"The best trials of the sweep {trials.sweep}, on {data}.", *verdicts])
    lines = [
        r"% Needs \usepackage{booktabs}.",
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{escape_latex(caption)}}}",
        rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}",
        r"\toprule",
        " & ".join(map(escape_latex, header)) + r" \\",
        r"\midrule",
        *body,
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join([*lines, ""]).encode("utf-8")
