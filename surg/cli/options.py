"""Options that several commands share."""

from typing import Annotated, Any

from typer import Option

from surg.errors import UserError

DataOption = Annotated[str, Option(help="A dataset's name. The phantom is generated on demand.")]
PresetOption = Annotated[
    str | None, Option(help="demo, small or paper. Default: demo on the phantom, else small.")
]
SetOption = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a field of the recipe.")
]
SeedOption = Annotated[int | None, Option(min=0, help="Short for --set seed=N.")]
FromOption = Annotated[
    str | None,
    Option("--from", metavar="MODEL", help="Teach this promoted model the new classes of --data."),
]
EvalDataOption = Annotated[
    str | None,
    Option(help="With --from: a dataset whose val and test frames label the old instruments."),
]
GpuShareOption = Annotated[
    float | None,
    Option(
        min=0,
        max=1,
        help="Each worker's share of a GPU. Default: 1, or 0.25 if trials train nothing.",
    ),
]
ConcurrencyOption = Annotated[
    int | None, Option(min=1, help="Trials at once. Default: as many as the cluster holds.")
]


def resolve_from_option(
    parent: str | None, data: str, eval_data: str | None
) -> tuple[str, dict[str, Any]]:
    """Return the dataset's name and the overrides that `--from` stands for."""
    if parent is None:
        if eval_data:
            raise UserError("--eval-data scores what a taught model retains. Add --from MODEL.")
        return data, {}
    from surg.progress import Progress
    from surg.registry.teaching import prepare_teaching

    with Progress() as progress:
        return prepare_teaching(parent, data, eval_data, progress)


def split_assignments(assignments: list[str] | None, option: str) -> dict[str, str]:
    """Split each KEY=VALUES of `--param` or `--vary`, and return the VALUES text by key."""
    texts: dict[str, str] = {}
    for assignment in assignments or []:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not (key and equals):
            raise UserError(
                f"{option} takes KEY=VALUES, such as fuse.top_k=0.1,0.2, not '{assignment}'."
            )
        if key in texts:
            raise UserError(f"{option} {key} is given twice. List all its values in one.")
        texts[key] = text
    return texts


def parse_overrides(assignments: list[str] | None, seed: int | None) -> dict[str, Any]:
    """Return the values of `--set` and `--seed`, by dotted key."""
    from surg.api import merge_overrides
    from surg.engine.dotted_keys import parse_assignments

    return merge_overrides(parse_assignments(assignments or []), seed)
