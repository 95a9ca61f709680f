"""`surg run`: runs one recipe in this process."""

from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from surg.cli.models import AliasOption, ForceOption, print_promotion
from surg.cli.options import (
    DataOption,
    EvalDataOption,
    FromOption,
    PresetOption,
    SeedOption,
    SetOption,
    parse_overrides,
    resolve_from_option,
)
from surg.cli.output import JsonOption, print_json, print_table


def run(
    recipe: Annotated[str, Argument(help="segment, surgcss, rosis, or a YAML file.")],
    data: DataOption = "phantom",
    preset: PresetOption = None,
    assignments: SetOption = None,
    seed: SeedOption = None,
    parent: FromOption = None,
    eval_data: EvalDataOption = None,
    diagnose: Annotated[bool, Option("--diagnose", help="Add the diagnostics.")] = False,
    promote: Annotated[
        str | None, Option(metavar="MODEL", help="Register the result as a model of this name.")
    ] = None,
    alias: AliasOption = "champion",
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Run one recipe, reusing every stage that is cached."""
    from surg import api

    data, inherited = resolve_from_option(parent, data, eval_data)
    overrides = inherited | parse_overrides(assignments, seed)
    result = api.run(
        recipe,
        data=data,
        preset=preset,
        set=overrides,
        diagnose=diagnose,
        promote=promote,
        alias=alias,
        force=force,
    )
    if as_json:
        print_json(asdict(result))
        return
    rows = [(name, value) for name, value in result.metrics.items() if "/share/" not in name]
    print_table([f"On {data}", "%"], rows)
    print(f"Computed: {', '.join(result.computed) or 'nothing'}")
    print(f"Reused: {', '.join(result.reused) or 'nothing'}")
    if promote and result.promoted:
        print_promotion(result.promoted, promote, alias)
