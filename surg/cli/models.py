"""`surg promote` and `surg models`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from surg.cli.output import JsonOption, print_json, print_table

if TYPE_CHECKING:
    from surg.registry.promotion import Promoted

app = typer.Typer(help="List promoted models, show their cards, copy them, and roll back.")

ModelArgument = Annotated[
    str, Argument(help="models:/NAME@ALIAS, models:/NAME/VERSION, or a model's folder.")
]
AliasOption = Annotated[str, Option(help="The alias to move.")]
ForceOption = Annotated[
    bool, Option("--force", help="Even if the alias's current model is better, or not comparable.")
]


def promote(
    sweep: Annotated[str, Argument(help="The sweep's name.")],
    trial: Annotated[
        int | None, Option(min=0, help="Any complete trial. Default: the best.")
    ] = None,
    model: Annotated[str | None, Option(help="The model's name. Default: the sweep's.")] = None,
    alias: AliasOption = "champion",
    single: Annotated[
        bool, Option("--single", help="Of a cross-validated sweep: one model, not the ensemble.")
    ] = False,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Check a trial's model, score it on the test split, and make it the champion."""
    from surg import api

    promoted = api.promote(sweep, trial=trial, model=model, alias=alias, force=force, single=single)
    if as_json:
        print_json(asdict(promoted))
    else:
        print_promotion(promoted, model or sweep, alias)


def print_promotion(promoted: "Promoted", model: str, alias: str) -> None:
    from surg.registry.model_card import SCORE_COLUMNS, describe_members, forms_table, score_rows

    print_table(["%", *SCORE_COLUMNS], score_rows(promoted.metrics))
    if promoted.forms:
        print_table(*forms_table(promoted.forms))
    if promoted.verdict:
        print(f"Verdict on test: {promoted.verdict['text']}")
    for remark in promoted.remarks:
        print(remark)
    version = f"version {promoted.version}"
    if not promoted.new_version:
        version += ", registered earlier"
    subject = "The run's model" if promoted.trial is None else f"Trial {promoted.trial}"
    print(f"{subject} is {promoted.uri} ({version}).")
    if promoted.members:
        print(describe_members(promoted.members))
    if promoted.replaced:
        option = "" if alias == "champion" else f" --alias {alias}"
        undo = f"surg models rollback {model}{option}"
        print(f"It replaces version {promoted.replaced}. To undo: {undo}")


@app.callback(invoke_without_command=True)
def _list_by_default(context: typer.Context, as_json: JsonOption = False) -> None:
    if context.invoked_subcommand is None:
        list_models(as_json=as_json)


@app.command("list")
def list_models(
    model: Annotated[str | None, Argument(help="A model's name. Default: all.")] = None,
    as_json: JsonOption = False,
) -> None:
    """List the versions, with their aliases, origin and scores."""
    from surg.registry.listing import list_versions

    versions = list_versions(model)
    if as_json:
        print_json({"versions": versions})
    elif not versions:
        print("There are no models yet. Make one with: surg promote SWEEP")
    else:
        rows = [version | {"aliases": ", ".join(version["aliases"])} for version in versions]
        print_table(list(rows[0]), [list(row.values()) for row in rows])


@app.command()
def show(model: ModelArgument, as_json: JsonOption = False) -> None:
    """Print a model's card."""
    from surg.registry.lineage import LINEAGE_FILE
    from surg.registry.model_card import CARD_FILE
    from surg.registry.versions import fetch_model

    with fetch_model(model, LINEAGE_FILE if as_json else CARD_FILE) as path:
        print(path.read_text("utf-8").rstrip())


@app.command()
def save(model: ModelArgument, out: Annotated[Path, Option(help="A new folder.")]) -> None:
    """Copy a model to a folder, which works without surg and without the registry."""
    from surg.registry.listing import save_copy

    save_copy(model, out)
    print(f"Wrote {out}")


@app.command()
def rollback(
    model: Annotated[str, Argument(help="The model's name.")],
    alias: AliasOption = "champion",
    to: Annotated[
        int | None, Option(min=1, metavar="VERSION", help="Default: the alias's previous one.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Move an alias back to an earlier version. No version is deleted."""
    from surg.registry.versions import locked_registry

    with locked_registry() as registry:
        before, after = registry.roll_back(model, alias, to)
    uri = f"models:/{model}@{alias}"
    if as_json:
        print_json({"uri": uri, "version": after.number, "replaced": before.number})
    else:
        print(f"{uri} is version {after.number}; it was version {before.number}.")
