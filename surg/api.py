"""The Python API: `surg.run`, `surg.sweep` and the rest. The commands call the same functions.

Example:
    import surg

    surg.sweep("dwf", name="fusion", trials=30)
    surg.trials("fusion").nlargest(5, "value")
"""

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from surg.engine.dotted_keys import Values, flatten
from surg.progress import Progress

if TYPE_CHECKING:  # each function imports what it needs, so `trials` never loads torch
    import pandas
    import torch

    from surg.registry.promotion import Promoted
    from surg.report.write import WrittenReport
    from surg.single_run import RunResult

NameOrPath = str | os.PathLike[str]


def run(
    recipe: NameOrPath,
    *,
    data: str = "phantom",
    preset: str | None = None,
    set: Mapping[str, Any] | None = None,
    seed: int | None = None,
    diagnose: bool = False,
    promote: str | None = None,
    alias: str = "champion",
    force: bool = False,
) -> "RunResult":
    """Run one recipe in this process, as `surg run` does.

    The result has the `metrics`, and the names of the stages that were `computed` and `reused`.
    With `promote`, a model's name, its `promoted` is what `surg.promote` would return.
    """
    from surg.single_run import PromotionRequest, run_recipe

    promotion = None if promote is None else PromotionRequest(promote, alias, force)
    with Progress() as progress:
        return run_recipe(
            os.fspath(recipe),
            data,
            preset=preset,
            overrides=merge_overrides(set, seed),
            diagnose=diagnose,
            report=progress,
            promotion=promotion,
        )


def sweep(
    space: NameOrPath | Mapping[str, Any],
    *,
    data: str = "phantom",
    name: str | None = None,
    trials: int | None = None,
    param: Mapping[str, Any] | None = None,
    folds: int | None = None,
    preset: str | None = None,
    set: Mapping[str, Any] | None = None,
    seed: int | None = None,
    timeout: float | None = None,
    gpu_share: float | None = None,
    concurrency: int | None = None,
    confirm: int | None = None,
    confirm_on: Literal["seeds", "folds"] = "seeds",
    repeats: int | None = None,
    dry_run: bool = False,
) -> dict[str, Any]:
    """Run or continue a sweep, as `surg sweep` does, and return its `status`.

    `space` is a built-in space, a YAML file, a dict with such a file's fields, or a recipe whose
    keys `param` lists. `trials` is 20 by default, and unlimited if there is a `timeout`.
    With `dry_run`, return an estimate of its time and disk space instead.
    """
    started = time.monotonic()  # the imports take seconds, which count towards `timeout`
    from surg.search.driver import run_sweep
    from surg.search.request import request_sweep
    from surg.search.summary import summarise

    request = request_sweep(
        space if isinstance(space, Mapping) else os.fspath(space),
        data,
        name,
        preset,
        merge_overrides(set, seed),
        started,
        param=param,
        trials=trials,
        folds=folds,
        timeout=timeout,
        gpu_share=gpu_share,
        concurrency=concurrency,
        confirm=confirm,
        confirm_on=confirm_on,
        repeats=repeats,
    )
    if dry_run:
        from surg.search.dry_run import estimate_sweep

        return estimate_sweep(*request)
    return summarise(run_sweep(*request))


def compare(
    recipe: NameOrPath,
    *,
    data: str = "phantom",
    vary: Mapping[str, Any] | None = None,
    variants: Mapping[str, Mapping[str, Any] | None] | NameOrPath | None = None,
    seeds: int | None = None,
    folds: int | None = None,
    metric: str | Sequence[str] | None = None,
    split: Literal["val", "test"] = "val",
    per_class: bool = True,
    out: NameOrPath | None = None,
    name: str | None = None,
    preset: str | None = None,
    set: Mapping[str, Any] | None = None,
    seed: int | None = None,
    gpu_share: float | None = None,
    concurrency: int | None = None,
) -> dict[str, Any]:
    """Run each variant on each seed or fold, and return what `surg compare --json` prints.

    `vary` has a list of values for each key. `variants` has settings for each row's name, or is a
    YAML file of them. The suffix of `out` chooses the table's format: .tex, .md or .csv.
    """
    from surg.engine.validation import validate
    from surg.report.comparison import exporter_for
    from surg.report.exports import write_file
    from surg.search.compare import run_comparison
    from surg.search.compare_plan import CompareOptions, plan_comparison

    path = None if out is None else Path(out).expanduser()
    export = exporter_for(path) if path else None  # a wrong suffix fails before any training
    options = {
        "data": data,
        "vary": vary,
        "variants": variants,
        "seeds": seeds,
        "folds": folds,
        "metric": metric,
        "split": split,
        "per_class": per_class,
        "name": name,
        "preset": preset,
        "gpu_share": gpu_share,
        "concurrency": concurrency,
    }
    overrides = merge_overrides(set, seed)
    plan = plan_comparison(os.fspath(recipe), overrides, validate(CompareOptions, options))
    result = run_comparison(plan)
    if path and export:
        write_file(path, export(result))
    return result


def status(sweep: str) -> dict[str, Any]:
    """Return what `surg status SWEEP --json` prints: `best`, `verdict`, `trials` and more."""
    from surg.search.record import open_sweep
    from surg.search.summary import summarise

    return summarise(open_sweep(sweep))


def trials(sweep: str) -> "pandas.DataFrame":
    """Return a table of parameters and metrics, with a row per trial, indexed by its number."""
    from surg.report.exports import trial_table
    from surg.report.gather import gather_trials
    from surg.search.record import open_sweep

    record = open_sweep(sweep)
    rows = gather_trials(record, record.trials())
    return trial_table(rows).to_pandas().set_index("number")


def write_report(
    sweep: str, out: NameOrPath | None = None, *, frames: bool = True
) -> "WrittenReport":
    """Write a sweep's report, as `surg report` does.

    The suffix of `out` chooses the format: .html, .csv, .parquet or .tex.
    """
    from surg.report import write

    return write.write_report(sweep, out, frames=frames)


def promote(
    sweep: str,
    *,
    trial: int | None = None,
    model: str | None = None,
    alias: str = "champion",
    force: bool = False,
    single: bool = False,
) -> "Promoted":
    """Register a trial's model under an alias, as `surg promote` does. By default, the best trial.

    The result has the model's `uri`, its `metrics`, and the `verdict` on the test split.
    With `single`, a cross-validated sweep gives one model instead of an ensemble.
    """
    from surg.search.trial_promotion import promote_sweep

    with Progress() as progress:
        return promote_sweep(
            sweep,
            trial=trial,
            model=model,
            alias=alias,
            force=force,
            single=single,
            report=progress,
        )


def load_model(model: NameOrPath, device: "str | torch.device | None" = None) -> Any:
    """Load a promoted model from its URI or folder. By default it runs on a GPU if there is one.

    `segment(frames)` turns RGB arrays of any size into maps of class ids, which `classes` names.
    """
    import torch

    from surg.inference.bundle import open_bundle
    from surg.registry.versions import BUNDLE_PATH, fetch_model

    with fetch_model(os.fspath(model), BUNDLE_PATH) as bundle:
        return open_bundle(bundle, None if device is None else torch.device(device))


def merge_overrides(values: Mapping[str, Any] | None, seed: int | None) -> Values:
    """Return the values by dotted key, with the seed added if one is given."""
    overrides = flatten(values or {})
    if seed is not None:
        overrides["seed"] = seed
    return overrides
