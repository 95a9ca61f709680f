"""`surg reproduce`: fills in a paper's tables, on any dataset."""

from typing import Annotated, Any, Literal

from typer import Argument, Option

from surg.cli.options import DataOption, PresetOption, SeedOption, SetOption, parse_overrides
from surg.cli.output import JsonOption, print_json, print_table


def reproduce(
    paper: Annotated[str, Argument(help="surgcss, rosis, or a YAML file of tables.")],
    data: DataOption = "phantom",
    table: Annotated[
        list[str] | None, Option(help="A table's number. Repeat it for more. Default: all.")
    ] = None,
    preset: PresetOption = None,
    assignments: SetOption = None,
    seed: SeedOption = None,
    name: Annotated[
        str | None, Option(help="The sweeps are NAME-table1 and so on. Default: PAPER-DATA.")
    ] = None,
    split: Annotated[
        Literal["val", "test"] | None,
        Option(help="The split to report. Default: test on the paper's own data, else val."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Run the grids behind a paper's tables. Kill it at any time; the same command continues."""
    from surg.search import reproduce as reproduction

    result = reproduction.reproduce(
        paper,
        data,
        tables=table or (),
        preset=preset,
        overrides=parse_overrides(assignments, seed),
        name=name,
        split=split,
    )
    if as_json:
        print_json(result)
        return
    for number, scores in result["tables"].items():
        print(f"Table {number}: {scores['title']}")
        print(f"On the {scores['split']} split of {data}, with the {result['preset']} preset.")
        _print_scores(scores)


def _print_scores(table: dict[str, Any]) -> None:
    if table["compared"]:
        print("Published figures are in brackets.")
    else:
        print("No published figure compares.")
    columns = table["columns"]
    rows = [
        [name, *(_format_score(row, column) for column in columns)]
        for name, row in table["rows"].items()
    ]
    if rows:
        print_table(["", *columns], rows)
    for skipped in table["skipped"]:
        print(f"Skipped {skipped}")
    for failure in table["failed"]:
        print(failure)
    print()


def _format_score(row: dict[str, Any], column: str) -> str:
    """Return our score, followed by the published one in brackets if there is one."""
    ours = f"{row['ours'][column]:.2f}" if column in row["ours"] else "-"
    if column not in row["published"]:
        return ours
    return f"{ours} ({row['published'][column]:.2f})"
