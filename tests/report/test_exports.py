import csv
import io
import shutil
import subprocess
from dataclasses import replace

import pytest
from pyarrow import parquet

from surg.report.contents import TrialRow
from surg.report.exports import as_csv, as_latex, as_parquet, escape_latex
from tests.report.sweeps import HOSTILE_NAMES, fake_table

FORMULAS = ["=1+1", "+1", "-1+A1", "@SUM(A1)", "\t=1", "\r=1", "  =1", "\n=1"]


def read_csv(trials):
    return list(csv.DictReader(io.StringIO(as_csv(trials).decode(), newline="")))


def test_csv_and_parquet_hold_every_trial_with_its_types():
    trials = fake_table(
        [
            ({"rate": 1e-5, "on": True, "size": [32, 64], "mixed": 1}, 50.123456789),
            ({"rate": -2, "on": False, "mixed": "auto"}, -3.0),
        ]
    )
    failed = TrialRow(number=2, state="FAIL", params={}, metrics={}, seconds=0.5, error='a,"b"\nc')
    trials = replace(trials, rows=[*trials.rows, failed])
    assert parquet.read_table(io.BytesIO(as_parquet(trials))).to_pydict() == {
        "number": [0, 1, 2],
        "state": ["COMPLETE", "COMPLETE", "FAIL"],
        "value": [50.123456789, -3.0, None],
        "rate": [1e-5, -2.0, None],
        "on": [True, False, None],
        "size": ["[32, 64]", None, None],
        "mixed": ["1", "auto", None],
        "val/miou": [50.123456789, -3.0, None],
        "seconds": [1.0, 1.0, 0.5],
        "error": [None, None, 'a,"b"\nc'],
    }
    first, second, third = read_csv(trials)
    assert (first["value"], second["value"], third["value"]) == ("50.123456789", "-3.0", "")
    assert third["error"] == failed.error


def test_no_cell_of_the_csv_is_a_formula_and_parquet_keeps_names_as_they_are():
    trials = fake_table([({"=key": name}, 1.0) for name in FORMULAS])
    assert [row["'=key"] for row in read_csv(trials)] == [f"'{name}" for name in FORMULAS]
    assert parquet.read_table(io.BytesIO(as_parquet(trials)))["=key"].to_pylist() == FORMULAS


def test_latex_has_the_best_trials_and_the_baseline():
    trials = fake_table(
        [({"fuse.top_k": n / 100}, 40.0 + n) for n in range(30)], rerun_scores={29: [1, 2]}
    )
    lines = [line for line in as_latex(trials).decode().splitlines() if line.endswith(r"\\")]
    assert lines[0] == r"Trial & val/miou & Confirmed & fuse.top\_k \\"
    assert lines[1] == r"\textbf{29} & \textbf{69.00} & \textbf{1.50} & \textbf{0.29} \\"
    assert lines[-1] == r"0 (baseline) & 40.00 &  & 0 \\"
    assert len(lines) == 12


def test_latex_special_characters_are_escaped():
    assert escape_latex("\\input{x} 5% a_b --\n\n[$]") == (
        r"\textbackslash{}input\{x\} 5\% a\_b -{}-  {[}\${]}"
    )


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on PATH")
def test_latex_compiles_with_hostile_names(tmp_path):
    names = [name for name in HOSTILE_NAMES if name.isascii()] + [r"\undefined\\", "a\n\nb | ^^M"]
    trials = fake_table([({names[2]: name}, 1.0) for name in names], f"val/iou/{names[2]}")
    (tmp_path / "table.tex").write_bytes(as_latex(trials))
    document = r"\documentclass{article}\usepackage{booktabs}"
    (tmp_path / "paper.tex").write_text(document + r"\begin{document}\input{table}\end{document}")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout
