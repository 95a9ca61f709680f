"""Turns the options of `surg sweep`, or of `surg.sweep`, into the arguments of `run_sweep`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import Field, field_validator

from surg.engine.dotted_keys import Values
from surg.engine.validation import validate
from surg.errors import UserError
from surg.search.definition import Definition
from surg.search.driver import Budget
from surg.search.param_syntax import parse_parameters
from surg.search.record import continued_definition
from surg.search.space_loading import define_sweep
from surg.search.space_sources import load_space, with_parameters
from surg.search.strategy.confirm import ConfirmOn, request_confirmation
from surg.settings import Settings

DEFAULT_TRIALS = 20


class _SweepOptions(Settings):
    """The options of a sweep. No argument parser checks them in a Python call."""

    trials: int | None = Field(ge=1)
    param: dict[str, Any] | None
    folds: int | None = Field(ge=0, le=20)
    timeout: float | None = Field(ge=0)
    gpu_share: float | None = Field(ge=0, le=1)
    concurrency: int | None = Field(ge=1)
    confirm: int | None = Field(ge=1)
    confirm_on: ConfirmOn
    repeats: int | None = Field(ge=1)

    @field_validator("folds")
    @classmethod
    def _refuse_one_fold(cls, folds: int | None) -> int | None:
        if folds == 1:
            raise ValueError("cross-validation needs at least 2. Give 0 to turn it off.")
        return folds

    @property
    def trial_limit(self) -> int | None:
        # A confirmation starts when the search ends, so that search must not use up the time.
        is_timed = self.timeout is not None and self.confirm is None
        return self.trials or (None if is_timed else DEFAULT_TRIALS)


def request_sweep(
    source: str | Mapping[str, Any],
    data: str,
    name: str | None,
    preset: str | None,
    values: Values,
    started: float,
    **options: object,
) -> tuple[str, Definition, Budget]:
    """Return a sweep's name, definition and budget. A mistake raises before any cluster starts.

    `started` is the `time.monotonic()` from which the time budget counts.
    """
    checked = validate(_SweepOptions, options)
    added = parse_parameters(checked.param or {}, "--param")
    if pinned := added.keys() & values.keys():
        raise UserError(f"{min(pinned)} is given by both --param and --set. Remove one of them.")
    space = with_parameters(load_space(source, has_param_option=bool(added)), added)
    if checked.folds is not None:
        space = space.model_copy(update={"folds": checked.folds or None})

    stem = Path(source if isinstance(source, str) else space.recipe).stem
    name = name or f"{stem}-{data}"
    if checked.trials is None and checked.timeout is None and checked.confirm is None:
        checked = checked.model_copy(update={"timeout": space.timeout})
    definition = define_sweep(space, data, preset, values, continued_definition(name))
    budget = Budget(
        trials=checked.trial_limit,
        seconds=checked.timeout,
        started=started,
        gpu_share=checked.gpu_share,
        concurrency=checked.concurrency,
        confirm=request_confirmation(
            definition, checked.confirm, checked.confirm_on, checked.repeats
        ),
    )
    return name, definition, budget
