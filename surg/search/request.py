"""Turns the options of `surg sweep`, or of `surg.sweep`, into the arguments of `run_sweep`."""

from pydantic import Field

from surg.engine.dotted_keys import Values
from surg.engine.validation import validate
from surg.search.definition import Definition
from surg.search.driver import Budget
from surg.search.record import continued_definition
from surg.search.space_loading import define_sweep, read_space, space_file
from surg.search.strategy.confirm import ConfirmOn, request_confirmation
from surg.settings import Settings


class _BudgetOptions(Settings):
    """The options that say how much to run. No argument parser checks them in a Python call."""

    trials: int = Field(ge=1)
    timeout: float | None = Field(ge=0)
    gpu_share: float | None = Field(ge=0, le=1)
    concurrency: int | None = Field(ge=1)
    confirm: int | None = Field(ge=1)
    confirm_on: ConfirmOn
    repeats: int | None = Field(ge=1)


def request_sweep(
    space: str, data: str, name: str | None, preset: str | None, values: Values, **options: object
) -> tuple[str, Definition, Budget]:
    """Return a sweep's name, definition and budget. A mistake raises before any cluster starts."""
    checked = validate(_BudgetOptions, options)
    path = space_file(space)
    name = name or f"{path.stem}-{data}"
    definition = define_sweep(read_space(path), data, preset, values, continued_definition(name))
    budget = Budget(
        trials=checked.trials,
        seconds=checked.timeout,
        gpu_share=checked.gpu_share,
        concurrency=checked.concurrency,
        confirm=request_confirmation(
            definition, checked.confirm, checked.confirm_on, checked.repeats
        ),
    )
    return name, definition, budget
