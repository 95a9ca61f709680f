"""Reproducing a paper: a sweep for each table, and its figures beside the published ones."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache
from statistics import fmean
from typing import Any, Literal

from surg.data.phantom import default_preset
from surg.data.store.catalog import dataset_by_id
from surg.engine.dotted_keys import Values
from surg.errors import UserError, suggest
from surg.pipeline.loading import recipe_class
from surg.pipeline.runner import Runner
from surg.pipeline.stage import Node
from surg.progress import Progress, console
from surg.recipes.decode import Decode
from surg.search.define import define_sweep
from surg.search.definition import Definition
from surg.search.driver import Budget, run_sweep
from surg.search.paper import Paper, Table, paper_file, read_paper
from surg.search.record import Record
from surg.search.space import Space
from surg.search.trial import FOLD, Trial

Split = Literal["val", "test"]


@dataclass(frozen=True)
class Grid:
    """A table, fitted to a dataset."""

    table: Table
    definition: Definition
    cells: dict[tuple[str, str, int], Values]  # row, column, place among folds → a trial's params
    skipped: list[str]  # what, and why
    compared: bool  # whether the data is that of the published figures


def fit_table(
    paper: Paper, table: Table, data: str, preset: str | None, overrides: Mapping[str, Any]
) -> Grid:
    """What the table states beats `overrides`, or its rows would not be what they are called."""

    def define(configurations: list[Values]) -> Definition:
        space = Space(
            recipe=paper.recipe,
            set=paper.set | dict(overrides) | table.set,
            objective=paper.objective,
            configurations=configurations,
            diagnose=table.diagnose,
        )
        return define_sweep(space, data, preset, {})

    plain, skipped = define([]), {}
    cells: dict[tuple[str, str, int], Values] = {}
    dataset = plain.dataset()
    folds: list[Values] = [{FOLD: fold} for fold in table.folds] or [{}]
    for row_name, row in table.rows.items():
        if row.lacking:
            skipped[row_name] = row.lacking
            continue
        for column_name, column in table.columns.items():
            own = _variant(plain.pipeline, preset or default_preset(data), row.variant, overrides)
            values = own | row.set | column.set
            # Only the data's own settings can be a misfit. Anything else is a mistake.
            of_data = {key: value for key, value in values.items() if key.startswith("data.")}
            try:
                for fold in folds:
                    plain.plan(of_data | fold, dataset, None)
                cells |= {(row_name, column_name, at): values | f for at, f in enumerate(folds)}
            except UserError as error:
                name = column_name if of_data.keys() & column.set.keys() else row_name
                skipped[name] = re.split(r" \(|\. ", str(error))[0] + "."
    # The diagnostics' metrics are known only once they have run.
    if cells and not table.diagnose:
        recipe = plain.recipe(next(iter(cells.values())))
        offered = dict.fromkeys(recipe.metric_names(dataset), 0.0)
        if not any(_figures(offered, "val", "", c.metric) for c in table.columns.values()):
            cells = {}
            skipped["every row"] = "with these settings, none of this table's metrics exist."
    definition, benchmark = define(list(cells.values())), table.benchmark or paper.benchmark
    return Grid(
        table,
        definition,
        dict(zip(cells, definition.space.configurations, strict=True)),
        [f"{name}: {reason}" for name, reason in skipped.items()],
        compared=benchmark is not None and benchmark.matches(dataset, definition.values),
    )


def _variant(pipeline: str, preset: str, name: str | None, overrides: Mapping[str, Any]) -> Values:
    presets = recipe_class(pipeline).presets
    return {
        key: value
        for key, value in presets.get(f"{preset}-{name}", {}).items()
        if key not in overrides and (key, value) not in presets[preset].items()
    }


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
    """By default the test split is scored only where published figures stand beside ours."""
    paper = read_paper(path := paper_file(source))
    for number in tables:
        if number not in paper.tables:
            raise UserError(
                f"--table: {source} has no table '{number}'. {suggest('', paper.tables)}"
            )
    grids = {
        number: fit_table(paper, paper.tables[number], data, preset, overrides)
        for number in tables or paper.tables
    }
    for grid in grids.values():
        _check_split(grid, split)
    records: dict[str, Record | None] = dict.fromkeys(grids)
    with ExitStack() as ray:
        for number, grid in grids.items():
            if not grid.cells:
                continue
            sweep = f"{name or f'{path.stem}-{data}'}-table{number}"
            console.print(f"Table {number}, as the sweep {sweep}")
            records[number] = run_sweep(sweep, grid.definition, Budget(trials=None), ray)
    with Progress() as progress:
        runner = Runner(report=progress)
        filled = {n: fill_table(grid, records[n], split, runner) for n, grid in grids.items()}
    preset = preset or default_preset(data)
    return {"paper": path.stem, "data": data, "preset": preset, "tables": filled}


def _check_split(grid: Grid, split: Split | None) -> None:
    """Planning has checked the validation frames. Test frames are read only after training."""
    if _split_of(grid, split) == "val":
        return
    definition, dataset = grid.definition, grid.definition.dataset()
    for params in grid.cells.values():
        for node in definition.plan(params, dataset, None):
            if not isinstance(stage := node.stage, Decode):
                continue
            if "test" not in dataset_by_id(stage.dataset.location).splits(stage.fold):
                other = definition.trial_values(params).get("evaluate.cross_data")
                name = definition.dataset_name if node.name == "data" else other
                raise UserError(f"'{name}' has no test frames. Give --split val.")


def _split_of(grid: Grid, asked: Split | None) -> Split:
    return asked or ("test" if grid.compared else "val")


def fill_table(
    grid: Grid, record: Record | None, split: Split | None, runner: Runner
) -> dict[str, Any]:
    table, definition, split = grid.table, grid.definition, _split_of(grid, split)
    trials = {
        definition.identity(trial.params): trial for trial in (record.trials() if record else [])
    }
    beside = grid.compared and split == "test"

    @cache
    def metrics_of(identity: str, after: str | None) -> dict[str, float]:
        trial = trials[identity]
        if trial.state != "COMPLETE" or (split == "val" and after is None):
            return trial.outcome.metrics
        return _rescore(definition, trial, split, after, runner)

    rows: dict[str, dict[str, Any]] = {
        name: {"ours": {}, "published": row.published if beside else {}, "trials": []}
        for name, row in table.rows.items()
    }
    failures = {}
    by_fold: dict[tuple[str, str], list[float]] = {}
    for (row, column, _), params in grid.cells.items():
        trial = trials[identity := definition.identity(params)]
        metrics = metrics_of(identity, table.rows[row].after)
        for name, value in _figures(metrics, split, column, table.columns[column].metric).items():
            by_fold.setdefault((row, name), []).append(value)
        rows[row]["trials"] = sorted({*rows[row]["trials"], trial.number})
        if trial.outcome.error:
            failures[trial.number] = f"{row}: trial {trial.number} failed: {trial.outcome.error}"
    for (row, name), values in by_fold.items():
        # A class may be missing from a fold, but a failed fold must not pass for one.
        if not (table.folds and failures.keys() & set(rows[row]["trials"])):
            rows[row]["ours"][name] = fmean(values)
    named = dict.fromkeys(c for r in rows.values() for c in [*r["ours"], *r["published"]])
    patterns = [_pattern(column) for column in table.columns]
    columns = [name for pattern in patterns for name in named if pattern.fullmatch(name)]
    return {
        "title": table.title,
        "sweep": record and record.name,
        "split": split,
        "compared": beside,
        "columns": list(dict.fromkeys(columns)),
        "rows": {name: row for name, row in rows.items() if row["trials"] or row["published"]},
        "skipped": grid.skipped,
        "failed": list(failures.values()),
    }


def _pattern(text: str) -> re.Pattern[str]:
    return re.compile("(.*)".join(map(re.escape, text.split("*"))))


def _figures(metrics: Mapping[str, float], split: str, column: str, metric: str) -> Values:
    pattern, figures = _pattern(metric), {}
    for name, value in metrics.items():
        # A metric of no split, such as FID, has its full name in the file.
        without_split = "/".join(part for part in name.split("/", 2) if part != split)
        if (match := pattern.fullmatch(without_split)) and math.isfinite(value):
            figures[column.replace("*", "".join(match.groups()))] = value
    return figures


def _rescore(
    definition: Definition, trial: Trial, split: Split, after: str | None, runner: Runner
) -> dict[str, float]:
    """The trial's plan, with every stage that reads a split turned to this one."""

    def turned(node: Node) -> Node:
        if "split" in type(node.stage).model_fields:
            node = replace(node, stage=node.stage.model_copy(update={"split": split}))
        if after and node.name == "evaluate":
            node = replace(node, parents=dict.fromkeys(node.parents, after) | {"data": "data"})
        return node

    plan = definition.plan(trial.params, definition.dataset(), trial.outcome.precision)
    entries = runner.run([turned(node) for node in plan]).entries
    return definition.recipe(trial.params).metrics(entries)
