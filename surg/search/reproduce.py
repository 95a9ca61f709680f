"""`surg reproduce`: runs a sweep for each table of a paper, and fills the table with our scores."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from statistics import fmean
from typing import Any

from surg.data.phantom import default_preset
from surg.data.store.dataset import Dataset
from surg.engine.dotted_keys import Values
from surg.errors import UnsuitableModelError, UserError, suggest
from surg.pipeline.loading import recipe_class
from surg.pipeline.runner import Runner
from surg.progress import Progress, console
from surg.search.definition import Definition
from surg.search.driver import Budget, run_sweep
from surg.search.paper_tables import Paper, PaperTable, paper_file, read_paper
from surg.search.record import Record
from surg.search.rescoring import Split, check_has_test_frames, score_trial
from surg.search.space import Space
from surg.search.space_loading import define_sweep
from surg.search.trial import FOLD

DEFAULT_PRESET = "small"  # the papers' kind of model, which all their methods can train

Cell = tuple[str, str, int]  # row, column, and index into the table's folds


@dataclass(frozen=True)
class TablePlan:
    """The sweep that fills one table on one dataset."""

    table: PaperTable
    definition: Definition
    cells: dict[Cell, Values]  # the params of each cell's trial
    skipped: list[str]  # each row or column that cannot run, with the reason
    compared: bool  # whether the data is the benchmark of the published scores

    def split(self, requested: Split | None) -> Split:
        """Return the split to score: by default test, if there are published scores to compare."""
        return requested or ("test" if self.compared else "val")


def reproduce(
    source: str,
    data: str,
    *,
    tables: Sequence[str] = (),
    preset: str | None = None,
    overrides: Mapping[str, Any],
    name: str | None = None,
    split: Split | None = None,
) -> dict[str, Any]:
    """Run a paper's tables, by default all. Return what `surg reproduce --json` prints."""
    path = paper_file(source)
    paper = read_paper(path)
    preset = preset or default_preset(data) or DEFAULT_PRESET
    for number in tables:
        if number not in paper.tables:
            raise UserError(
                f"--table: {source} has no table '{number}'. {suggest('', paper.tables)}"
            )
    plans = {
        number: plan_table(paper, paper.tables[number], data, preset, overrides)
        for number in tables or paper.tables
    }
    for plan in plans.values():
        if plan.split(split) == "test":
            check_has_test_frames(plan.definition, plan.cells.values())

    name = name or f"{path.stem}-{data}"
    records: dict[str, Record] = {}
    with ExitStack() as keep_ray:
        for number, plan in plans.items():
            if not plan.cells:
                continue
            sweep = f"{name}-table{number}"
            console.print(f"Table {number}, as the sweep {sweep}")
            records[number] = run_sweep(sweep, plan.definition, Budget(trials=None), keep_ray)
    with Progress() as progress:
        runner = Runner(report=progress)
        filled = {
            number: fill_table(plan, records.get(number), split, runner)
            for number, plan in plans.items()
        }
    return {"paper": path.stem, "data": data, "preset": preset, "tables": filled}


def plan_table(
    paper: Paper, table: PaperTable, data: str, preset: str, overrides: Mapping[str, Any]
) -> TablePlan:
    """Return the sweep for a table, without the rows and columns that do not fit the data.

    The table's values beat `overrides`, since its rows would otherwise be misnamed.
    """

    def define(configurations: list[Values]) -> Definition:
        space = Space(
            recipe=paper.recipe,
            set=paper.set | dict(overrides) | table.set,
            objective=paper.objective,
            configurations=configurations,
            diagnose=table.diagnose,
        )
        return define_sweep(space, data, preset, {})

    baseline_only = define([])
    dataset = baseline_only.dataset()
    folds: list[Values] = [{FOLD: fold} for fold in table.folds] or [{}]
    cells: dict[Cell, Values] = {}
    skipped: dict[str, str] = {}  # row or column → reason
    for row_name, row in table.rows.items():
        if row.lacking:
            skipped[row_name] = row.lacking
            continue
        variant = _variant_values(baseline_only.pipeline, preset, row.variant, overrides)
        for column_name, column in table.columns.items():
            values = variant | row.set | column.set
            if reason := _reason_method_cannot_train(baseline_only, values, dataset):
                skipped[row_name] = reason
                continue
            # Otherwise only data settings are a reason to skip. An error in any other is a mistake.
            data_values = {key: value for key, value in values.items() if key.startswith("data.")}
            try:
                for fold in folds:
                    baseline_only.plan(data_values | fold, dataset, None)
            except UserError as error:
                at_fault = column_name if data_values.keys() & column.set.keys() else row_name
                skipped[at_fault] = _first_sentence(str(error))
                continue
            for index, fold in enumerate(folds):
                cells[row_name, column_name, index] = values | fold

    # The metrics of the diagnostics are known only once they have run.
    if cells and not table.diagnose:
        first_params = next(iter(cells.values()))
        if not _reports_any_column(baseline_only, first_params, dataset, table):
            cells = {}
            skipped["every row"] = "with these settings, none of this table's metrics exist."

    definition = define(list(cells.values()))
    benchmark = table.benchmark or paper.benchmark
    return TablePlan(
        table=table,
        definition=definition,
        cells=dict(zip(cells, definition.space.configurations, strict=True)),
        skipped=[f"{name}: {reason}" for name, reason in skipped.items()],
        compared=benchmark is not None and benchmark.matches(dataset, definition.values),
    )


def _reason_method_cannot_train(
    definition: Definition, values: Values, dataset: Dataset
) -> str | None:
    """Return why a row's method does not suit the model, or None if it does."""
    try:
        definition.plan(values, dataset, None)
    except UnsuitableModelError as error:
        return _first_sentence(str(error))
    except UserError:  # the caller finds other mistakes, and says where they are
        pass
    return None


def _variant_values(
    pipeline: str, preset: str, variant: str | None, overrides: Mapping[str, Any]
) -> Values:
    """Return the values in which PRESET-VARIANT differs from PRESET, except overridden ones."""
    presets = recipe_class(pipeline).presets
    return {
        key: value
        for key, value in presets.get(f"{preset}-{variant}", {}).items()
        if key not in overrides and (key, value) not in presets[preset].items()
    }


def _first_sentence(message: str) -> str:
    """Return a message up to its first full stop or bracket."""
    return re.split(r" \(|\. ", message)[0] + "."


def _reports_any_column(
    definition: Definition, params: Values, dataset: Dataset, table: PaperTable
) -> bool:
    metrics = dict.fromkeys(definition.recipe(params).metric_names(dataset), 0.0)
    return any(
        _column_scores(metrics, "val", name, column.metric)
        for name, column in table.columns.items()
    )


def fill_table(
    plan: TablePlan, record: Record | None, split: Split | None, runner: Runner
) -> dict[str, Any]:
    """Return a table with our scores. `record` is its sweep's, or None if nothing could run."""
    table, definition = plan.table, plan.definition
    scored_split = plan.split(split)
    show_published = plan.compared and scored_split == "test"
    stored_trials = record.trials() if record else []
    trials = {definition.configuration_id(trial.params): trial for trial in stored_trials}

    @cache
    def metrics_of(configuration_id: str, after: str | None) -> dict[str, float]:
        return score_trial(definition, trials[configuration_id], scored_split, runner, after)

    rows: dict[str, dict[str, Any]] = {
        name: {"ours": {}, "published": row.published if show_published else {}, "trials": []}
        for name, row in table.rows.items()
    }
    failures: dict[int, str] = {}  # by trial number
    fold_scores: dict[tuple[str, str], list[float]] = {}  # by row and column
    for (row, column, _), params in plan.cells.items():
        configuration_id = definition.configuration_id(params)
        trial = trials[configuration_id]
        metrics = metrics_of(configuration_id, table.rows[row].after)
        scores = _column_scores(metrics, scored_split, column, table.columns[column].metric)
        for name, score in scores.items():
            fold_scores.setdefault((row, name), []).append(score)
        rows[row]["trials"] = sorted({*rows[row]["trials"], trial.number})
        if trial.outcome.error:
            failures[trial.number] = f"{row}: trial {trial.number} failed: {trial.outcome.error}"
    for (row, column), values in fold_scores.items():
        # A mean may leave out a fold that lacks the class, but not a fold that failed.
        has_failed_fold = table.folds and failures.keys() & set(rows[row]["trials"])
        if not has_failed_fold:
            rows[row]["ours"][column] = fmean(values)

    return {
        "title": table.title,
        "sweep": record and record.name,
        "split": scored_split,
        "compared": show_published,
        "columns": _column_names(table, rows),
        "rows": {name: row for name, row in rows.items() if row["trials"] or row["published"]},
        "skipped": plan.skipped,
        "failed": list(failures.values()),
    }


def _column_names(table: PaperTable, rows: Mapping[str, dict[str, Any]]) -> list[str]:
    """Return the columns that hold any score, in the table's order and with each `*` expanded."""
    filled = [name for row in rows.values() for name in [*row["ours"], *row["published"]]]
    patterns = [_wildcard_pattern(column) for column in table.columns]
    ordered = [name for pattern in patterns for name in filled if pattern.fullmatch(name)]
    return list(dict.fromkeys(ordered))


def _wildcard_pattern(text: str) -> re.Pattern[str]:
    """Return a pattern in which each `*` of the text captures anything."""
    return re.compile("(.*)".join(map(re.escape, text.split("*"))))


def _column_scores(
    metrics: Mapping[str, float], split: str, column: str, metric: str
) -> dict[str, float]:
    """Return the finite scores that match a column's metric, by the column's expanded name."""
    pattern = _wildcard_pattern(metric)
    scores = {}
    for name, value in metrics.items():
        # A metric that belongs to no split, such as FID, keeps its full name.
        without_split = "/".join(part for part in name.split("/", 2) if part != split)
        match = pattern.fullmatch(without_split)
        if match and math.isfinite(value):
            scores[column.replace("*", "".join(match.groups()))] = value
    return scores
