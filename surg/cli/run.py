"""`surg run`: one pipeline, in this process."""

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
    overrides,
    teaching,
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
    from surg.progress import Progress
    from surg.single_run import run_recipe

    data, inherited = teaching(parent, data, eval_data)
    with Progress() as progress:
        result = run_recipe(
            recipe,
            data,
            preset=preset,
            overrides=inherited | overrides(assignments, seed),
            diagnose=diagnose,
            report=progress,
        )
    if as_json:
        print_json(asdict(result))
        return
    shown = [row for row in result.metrics.items() if "/share/" not in row[0]]
    print_table([f"On {data}", "%"], shown)
    print(f"Computed: {', '.join(result.computed) or 'nothing'}")
    print(f"Reused: {', '.join(result.reused) or 'nothing'}")
