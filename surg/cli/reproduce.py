"""`surg reproduce`: a paper's tables, on any dataset."""

from typing import Annotated, Any, Literal

from typer import Argument, Option

from surg.cli.options import DataOption, PresetOption, SeedOption, SetOption, overrides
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
        overrides=overrides(assignments, seed),
        name=name,
        split=split,
    )
    if as_json:
        print_json(result)
        return
    for number, filled in result["tables"].items():
        print(f"Table {number}: {filled['title']}")
        print(f"On the {filled['split']} split of {data}, with the {result['preset']} preset.")
        _print_figures(filled)


def _print_figures(table: dict[str, Any]) -> None:
    def cell(row: dict[str, Any], column: str) -> str:
        ours = f"{row['ours'][column]:.2f}" if column in row["ours"] else "-"
        return f"{ours} ({row['published'][column]:.2f})" if column in row["published"] else ours

    columns = table["columns"]
    print(
        "Published figures are in brackets."
        if table["compared"]
        else "No published figure compares."
    )
    rows = [[name, *(cell(row, c) for c in columns)] for name, row in table["rows"].items()]
    if rows:
        print_table(["", *columns], rows)
    for line in [*(f"Skipped {what}" for what in table["skipped"]), *table["failed"], ""]:
        print(line)
