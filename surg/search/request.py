"""A sweep as the command line and Python both ask for it."""

from pydantic import Field

from surg.engine.dotted_keys import Values
from surg.engine.validation import validate
from surg.search.define import define_sweep, read_space, space_file
from surg.search.definition import Definition
from surg.search.driver import Budget
from surg.search.strategy.confirm import Fresh, confirm_request
from surg.settings import Settings


class _Options(Settings):
    """Those of `surg sweep` that say how much to run. Python has no parser that checks them."""

    trials: int = Field(ge=1)
    timeout: float | None = Field(ge=0)
    gpu_share: float | None = Field(ge=0, le=1)
    concurrency: int | None = Field(ge=1)
    confirm: int | None = Field(ge=1)
    confirm_on: Fresh
    repeats: int | None = Field(ge=1)


def request_sweep(
    space: str, data: str, name: str | None, preset: str | None, values: Values, **options: object
) -> tuple[str, Definition, Budget]:
    """What `run_sweep` takes. Every mistake shows here, before any cluster starts."""
    asked, path = validate(_Options, options), space_file(space)
    definition = define_sweep(read_space(path), data, preset, values)
    budget = Budget(
        trials=asked.trials,
        seconds=asked.timeout,
        gpu_share=asked.gpu_share,
        concurrency=asked.concurrency,
        confirm=confirm_request(definition, asked.confirm, asked.confirm_on, asked.repeats),
    )
    return name or f"{path.stem}-{data}", definition, budget
