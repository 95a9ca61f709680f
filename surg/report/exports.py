"""Exports a sweep's trials as Arrow, CSV, Parquet or LaTeX. Other tables share the writers."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import pyarrow as pa

from surg.data.readers.tables import escape_formula
from surg.errors import UserError
from surg.report.contents import TrialRow, TrialTable
from surg.report.formatting import format_exact, format_short, is_number

LATEX_TOP_TRIALS = 10
LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # or it is an argument of `\\`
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
# An underscore within a word is no markup.
MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")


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
    return csv_table(trial_table(trials).to_pydict())


def csv_table(columns: Mapping[str, Sequence[object]]) -> bytes:
    """Return the columns as CSV, in which no text is a spreadsheet formula."""
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    for row in [columns, *zip(*columns.values(), strict=True)]:
        writer.writerow(map(escape_formula, row))
    return buffer.getvalue().encode("utf-8")


def escape_markdown(text: str) -> str:
    """Escape Markdown's special characters, and join the lines into one."""
    return MARKDOWN_SYNTAX.sub(r"\\\g<0>", " ".join(text.split()))


def escape_latex(text: str) -> str:
    escaped = text.translate(LATEX_ESCAPES)
    return re.sub(r"([-',])(?=\1)", r"\1{}", escaped)  # or doubled marks become ligatures


def _latex_row(trials: TrialTable, row: TrialRow) -> list[str]:
    cells = [str(row.number) if row.number else "0 (baseline)"]
    cells += [f"{row.metrics[metric]:.2f}" for metric in trials.objectives]
    if trials.rerun_scores:
        scores = trials.rerun_scores.get(row.number)
        cells.append(f"{fmean(scores):.2f}" if scores else "")
    cells += [format_short(row.params.get(key, "")) for key in trials.param_keys]
    cells = [escape_latex(cell) for cell in cells]
    if row.number == trials.winner:
        cells = [rf"\textbf{{{cell}}}" for cell in cells]
    return cells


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
    return latex_table(header, body, caption)


def latex_table(
    header: Sequence[str],
    body: Sequence[Sequence[str]],
    caption: str,
    *,
    label_count: int = 1,
    shrink: bool = False,
) -> bytes:
    """Return a booktabs table. The header and caption are plain text; the body's cells are LaTeX.

    The first `label_count` columns are aligned left. With `shrink`, a wide table is scaled to fit.
    """
    alignment = "l" * label_count + "r" * (len(header) - label_count)
    tabular = [
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        " & ".join(map(escape_latex, header)) + r" \\",
        r"\midrule",
        *(" & ".join(cells) + r" \\" for cells in body),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    if shrink:
        tabular = [
            r"\providecommand{\resizebox}[3]{#3}% With graphicx, a wide table shrinks to fit.",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            *tabular[:-1],
            tabular[-1] + "}",
        ]
    lines = [
        r"% Needs \usepackage{booktabs}.",
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{escape_latex(caption)}}}",
        *tabular,
        r"\end{table}",
    ]
    return "\n".join([*lines, ""]).encode("utf-8")


def write_file(path: Path, content: bytes) -> None:
    """Write the file that `--out` names, and create its folder if needed."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from error
