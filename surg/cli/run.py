"""`surg run`: runs one recipe in this process."""

from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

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
    recipe: Annotated[str, Argument(help="surgcss, rosis, or a YAML file.")],
    data: DataOption = "phantom",
    preset: PresetOption = None,
    assignments: SetOption = None,
    seed: SeedOption = None,
    parent: FromOption = None,
    eval_data: EvalDataOption = None,
    diagnose: Annotated[bool, Option("--diagnose", help="Add the diagnostics.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Run one recipe, reusing every stage that is cached."""
    from surg import api

    data, inherited = resolve_from_option(parent, data, eval_data)
    overrides = inherited | parse_overrides(assignments, seed)
    result = api.run(recipe, data=data, preset=preset, set=overrides, diagnose=diagnose)
    if as_json:
        print_json(asdict(result))
        return
    rows = [(name, value) for name, value in result.metrics.items() if "/share/" not in name]
    print_table([f"On {data}", "%"], rows)
    print(f"Computed: {', '.join(result.computed) or 'nothing'}")
    print(f"Reused: {', '.join(result.reused) or 'nothing'}")
