"""`surg compare`: makes a paper's table of variants on several seeds or folds."""

from itertools import batched
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from surg.cli.options import (
    ConcurrencyOption,
    DataOption,
    EvalDataOption,
    FromOption,
    GpuShareOption,
    PresetOption,
    SetOption,
    parse_overrides,
    resolve_from_option,
    split_assignments,
)
from surg.cli.output import JsonOption, print_json, print_table
from surg.errors import StoppedError

CLASSES_PER_TABLE = 3  # more would not fit in 80 columns


def compare(
    recipe: Annotated[str, Argument(help="segment, surgcss, rosis, or a YAML file.")],
    data: DataOption = "phantom",
    vary: Annotated[
        list[str] | None,
        Option(metavar="KEY=A,B,C", help="A row for each value. Repeat it for all combinations."),
    ] = None,
    variants: Annotated[
        Path | None, Option(metavar="FILE", help="A YAML file of rows' names and their settings.")
    ] = None,
    seeds: Annotated[
        int | None, Option(metavar="N", help="Runs of each variant. Default: 3, or 1 with --folds.")
    ] = None,
    folds: Annotated[
        int | None, Option(metavar="K", help="Cross-validate, and compare over the K folds.")
    ] = None,
    metric: Annotated[
        list[str] | None,
        Option(help="The score to test. Repeat it for more columns. Default: the recipe's."),
    ] = None,
    split: Annotated[Literal["val", "test"], Option(help="The split to report.")] = "val",
    per_class: Annotated[bool, Option(help="Add a column for each class's IoU.")] = True,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Also write the table, as .tex, .md or .csv.")
    ] = None,
    name: Annotated[
        str | None, Option(help="The sweep's name. Default: one made from the shared settings.")
    ] = None,
    preset: PresetOption = None,
    assignments: SetOption = None,
    seed: Annotated[int | None, Option(min=0, help="The first seed.")] = None,
    parent: FromOption = None,
    eval_data: EvalDataOption = None,
    gpu_share: GpuShareOption = None,
    concurrency: ConcurrencyOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compare variants on several seeds or folds. Kill it any time; the same command continues."""
    from surg import api

    data, inherited = resolve_from_option(parent, data, eval_data)
    result = api.compare(
        recipe,
        data=data,
        vary=split_assignments(vary, "--vary"),
        variants=variants,
        seeds=seeds,
        folds=folds,
        metric=metric,
        split=split,
        per_class=per_class,
        out=out,
        name=name,
        preset=preset,
        set=inherited | parse_overrides(assignments, seed),
        gpu_share=gpu_share,
        concurrency=concurrency,
    )
    if as_json:
        print_json(result)
    else:
        _print_comparison(result)
        if out:
            print(f"Wrote {out}.")
    if result["failed"]:
        raise StoppedError("\n  ".join(["The table is incomplete.", *result["failed"]]))


def _print_comparison(result: dict[str, Any]) -> None:
    from rich.text import Text

    from surg.report.comparison import lay_out, rows_of

    table = lay_out(result)
    for scores in [table.summary, *batched(table.classes, CLASSES_PER_TABLE, strict=False)]:
        columns = [*table.labels, *scores]
        rows = [
            [Text(str(cell), style="bold" if cell.is_best else "") for cell in row]
            for row in rows_of(columns)
        ]
        print_table([column.title for column in columns], rows)
    print(table.caption)
    print(f"The runs are the trials of the sweep {result['name']}.")
