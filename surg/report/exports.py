"""The trials as a table: Arrow, and from it CSV and Parquet; and the leaders in LaTeX."""

import csv
import io
import re
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import pyarrow as pa

from surg.data.readers.tables import never_a_formula
from surg.report.contents import TrialTable
from surg.report.wording import brief, exact, is_number

LATEX_TRIALS = 10
LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {character: f"{{{character}}}" for character in "[]"}  # no optional argument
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
    """A row per trial: its parameters and all its metrics, under their own names."""
    rows = trials.rows
    scored = [row.metrics if row.state == "COMPLETE" else {} for row in rows]
    columns = {
        "number": pa.array([row.number for row in rows], pa.int64()),
        "state": pa.array([row.state for row in rows], pa.string()),
        "value": pa.array([metrics.get(trials.metric) for metrics in scored], pa.float64()),
    }
    if trials.confirmed:
        means = {number: fmean(scores) for number, scores in trials.confirmed.items()}
        columns["confirmed_value"] = pa.array([means.get(row.number) for row in rows])
    if len(trials.objectives) > 1:
        columns["pareto"] = pa.array([row.number in trials.front for row in rows], pa.bool_())
    columns |= {key: _column([row.params.get(key) for row in rows]) for key in trials.keys}
    for name in dict.fromkeys(name for metrics in scored for name in metrics):
        columns[name] = pa.array([metrics.get(name) for metrics in scored], pa.float64())
    columns["seconds"] = pa.array([row.seconds for row in rows], pa.float64())
    columns["error"] = pa.array([row.error for row in rows], pa.string())
    return pa.table(columns)


def _column(values: Sequence[Any]) -> pa.Array:
    """Numbers and switches keep their type. Lists, and choices of mixed types, become text."""
    given = [value for value in values if value is not None]
    if given and (all(map(is_number, given)) or all(isinstance(value, bool) for value in given)):
        return pa.array(values)
    return pa.array([None if value is None else exact(value) for value in values], pa.string())


def as_parquet(trials: TrialTable) -> bytes:
    from pyarrow import parquet

    buffer = io.BytesIO()
    parquet.write_table(trial_table(trials), buffer)
    return buffer.getvalue()


def as_csv(trials: TrialTable) -> bytes:
    table, buffer = trial_table(trials), io.StringIO()
    for row in [table.column_names, *zip(*table.to_pydict().values(), strict=True)]:
        csv.writer(buffer).writerow(map(never_a_formula, row))
    return buffer.getvalue().encode("utf-8")


def latex_text(text: str) -> str:
    return re.sub(r"([-',])(?=\1)", r"\1{}", text.translate(LATEX_ESCAPES))  # no ligatures


def as_latex(trials: TrialTable) -> bytes:
    """A `table` of the best trials and the published setting, with the verdict as its caption."""
    header = ["Trial", *trials.objectives, *["Confirmed"] * bool(trials.confirmed), *trials.keys]
    kept = {0, trials.winner, *trials.front, *trials.confirmed}
    lines = []
    for place, row in enumerate(trials.ranked):
        if place >= LATEX_TRIALS and row.number not in kept:
            continue
        cells = [str(row.number or "0 (published)")]
        cells += [f"{row.metrics[metric]:.2f}" for metric in trials.objectives]
        if trials.confirmed:
            scores = trials.confirmed.get(row.number)
            cells.append(f"{fmean(scores):.2f}" if scores else "")
        cells += [brief(row.params[key]) if key in row.params else "" for key in trials.keys]
        style = r"\textbf{{{}}}" if row.number == trials.winner else "{}"
        lines.append(" & ".join(style.format(latex_text(cell)) for cell in cells) + r" \\")
    verdicts = [f"{judgement.headline} {judgement.detail}" for judgement in trials.judgements]
    data = "the phantom's generated frames" if trials.is_phantom else trials.dataset
    caption = " ".join([f"The best trials of the sweep {trials.sweep}, on {data}.", *verdicts])
    text = [
        r"% Needs \usepackage{booktabs}.",
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{latex_text(caption)}}}",
        rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}",
        r"\toprule",
        " & ".join(map(latex_text, header)) + r" \\",
        r"\midrule",
        *lines,
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join([*text, ""]).encode("utf-8")
