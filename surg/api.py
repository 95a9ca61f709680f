"""surg from Python, on the same code as the commands. `surg.run` and the rest are these functions.

import surg

surg.sweep("dwf", name="fusion", trials=30)
surg.trials("fusion").nlargest(5, "value")
"""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from surg.engine.dotted_keys import Values, flatten
from surg.progress import Progress

if TYPE_CHECKING:  # each function imports what it needs, so that a table loads no torch
    import pandas
    import torch

    from surg.registry.promotion import Promoted
    from surg.report.write import Written
    from surg.single_run import RunResult

Source = str | os.PathLike[str]


def run(
    recipe: Source,
    *,
    data: str = "phantom",
    preset: str | None = None,
    set: Mapping[str, Any] | None = None,
    seed: int | None = None,
    diagnose: bool = False,
) -> "RunResult":
    """`surg run`: one recipe in this process. The result has `metrics`, `computed` and `reused`."""
    from surg.single_run import run_recipe

    with Progress() as progress:
        return run_recipe(
            os.fspath(recipe),
            data,
            preset=preset,
            overrides=_overrides(set, seed),
            diagnose=diagnose,
            report=progress,
        )


def sweep(
    space: Source,
    *,
    data: str = "phantom",
    name: str | None = None,
    trials: int = 20,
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
    """`surg sweep`: run or continue a sweep. It returns what `status` does, or the forecast."""
    from surg.search.driver import run_sweep
    from surg.search.request import request_sweep
    from surg.search.summary import summarise

    request = request_sweep(
        os.fspath(space),
        data,
        name,
        preset,
        _overrides(set, seed),
        trials=trials,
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


def status(sweep: str) -> dict[str, Any]:
    """`surg status SWEEP --json`: `best`, `verdict` and `trials`, among others."""
    from surg.search.record import open_sweep
    from surg.search.summary import summarise

    return summarise(open_sweep(sweep))


def trials(sweep: str) -> "pandas.DataFrame":
    """A row per trial, with its parameters and metrics: the table that `surg report` exports."""
    from surg.report.exports import trial_table
    from surg.report.gather import gather_trials
    from surg.search.record import open_sweep

    record = open_sweep(sweep)
    return trial_table(gather_trials(record, record.trials())).to_pandas().set_index("number")


def write_report(sweep: str, out: Source | None = None, *, frames: bool = True) -> "Written":
    """`surg report`. The file's ending chooses its format: .html, .csv, .parquet or .tex."""
    from surg.report import write

    return write.write_report(sweep, out, frames=frames)


def promote(
    sweep: str,
    *,
    trial: int | None = None,
    model: str | None = None,
    alias: str = "champion",
    force: bool = False,
) -> "Promoted":
    """`surg promote`. The result has the model's `uri`, its `metrics`, and the test `verdict`."""
    from surg.search.winner import promote_sweep

    with Progress() as progress:
        return promote_sweep(
            sweep, trial=trial, model=model, alias=alias, force=force, report=progress
        )


def load_model(model: Source, device: "str | torch.device | None" = None) -> Any:
    """A promoted model, by its URI or folder. By default it runs on a GPU if there is one.

    `segment(frames)` turns RGB arrays of any size into maps of class ids, which `classes` names.
    """
    import torch

    from surg.inference.bundle import open_bundle
    from surg.registry.versions import BUNDLE_PATH, fetched_model

    with fetched_model(os.fspath(model), BUNDLE_PATH) as bundle:
        return open_bundle(bundle, None if device is None else torch.device(device))


def _overrides(values: Mapping[str, Any] | None, seed: int | None) -> Values:
    return flatten(values or {}) | ({} if seed is None else {"seed": seed})
