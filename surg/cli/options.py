"""Options that `run` and `sweep` share."""

from typing import Annotated, Any

from typer import Option

DataOption = Annotated[str, Option(help="A dataset's name. The phantom is generated on demand.")]
PresetOption = Annotated[
    str | None, Option(help="demo, small or paper. Default: demo on the phantom, else small.")
]
SetOption = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a field of the recipe.")
]
SeedOption = Annotated[int | None, Option(min=0, help="Short for --set seed=N.")]


def overrides(assignments: list[str] | None, seed: int | None) -> dict[str, Any]:
    from surg.pipeline.config import parse_assignments

    return parse_assignments(assignments or []) | ({} if seed is None else {"seed": seed})
