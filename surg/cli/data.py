"""`surg data`: import and inspect datasets."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from surg.cli.output import JsonOption, print_json, print_table

app = typer.Typer(help="Import and inspect datasets.", no_args_is_help=True)

NameArgument = Annotated[str, Argument(metavar="NAME", help="The dataset's name.")]
BAR_WIDTH = 30


@app.command("import")
def import_(
    sources: Annotated[
        list[Path],
        Argument(metavar="SOURCE...", help="A download's folder, a frames.csv, or a COCO .json."),
    ],
    name: Annotated[str, Option(help="What to call the dataset.")],
    formats: Annotated[
        list[str] | None,
        Option("--format", help="The layout, if it is not recognised: once, or once per source."),
    ] = None,
    classes: Annotated[
        Path | None, Option(help="A classes.csv, if it does not lie beside your frames.")
    ] = None,
    class_map: Annotated[
        str | None, Option(help="How sources' classes merge: 'benchmark18', or a YAML file.")
    ] = None,
    unlabelled: Annotated[
        list[str] | None,
        Option(
            "--unlabelled",
            "--unlabeled",
            metavar="SOURCE[:CLASS]",
            help="Leave a class that a source lacks, or all such, out of loss and score there.",
        ),
    ] = None,
    year: Annotated[
        int | None, Option(min=2017, max=2018, help="The year of preprocessed EndoVis masks.")
    ] = None,
    joint_ids: Annotated[
        bool, Option("--joint-ids", help="EndoVis masks use ISINet's numbering for both years.")
    ] = False,
    video_pattern: Annotated[
        str | None,
        Option(metavar="REGEX", help="Finds the video in a frame's name, such as '(case\\d+)_'."),
    ] = None,
    keep_empty: Annotated[
        bool, Option("--keep-empty", help="COCO frames with no shapes truly show no class.")
    ] = False,
    test_videos: Annotated[
        str, Option(metavar="A,B,...", help="Videos to hold out for test.", show_default=False)
    ] = "",
    folds: Annotated[
        int | None, Option(min=2, max=100, help="Also store this many folds, by video.")
    ] = None,
    split_seed: Annotated[int, Option(min=0, help="Seeds the splits that are not given.")] = 0,
    as_json: JsonOption = False,
) -> None:
    """Check a dataset and store it. Several sources merge by class name."""
    from surg.data.importing import import_dataset
    from surg.data.source import Options
    from surg.data.store.summary import summarise
    from surg.progress import Progress

    options = Options(
        formats=formats or (),
        classes=classes,
        class_map=class_map,
        unlabelled=unlabelled or (),
        year=year,
        joint_ids=joint_ids,
        video_pattern=video_pattern,
        keep_empty=keep_empty,
        test_videos=[video.strip() for video in test_videos.split(",") if video.strip()],
        folds=folds,
        split_seed=split_seed,
    )
    with Progress() as progress:
        imported = import_dataset(sources, name, options, progress)
    summary = {"name": name, **summarise(imported.dataset), "skipped": len(imported.skipped)}
    _print_summary(summary, as_json)
    print(f"Imported. To see the overlays: surg data show {name}", file=sys.stderr)


def _print_summary(summary: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(summary)
    else:
        _print_counts(summary)
    for note in summary["notes"]:
        print(f"Note: {note}", file=sys.stderr)


def _print_counts(summary: dict[str, Any]) -> None:
    frames, by_split = summary["class_frames"], summary["class_frames_by_split"]
    most = max([1, *list(frames.values())[1:]])
    rows: list[list[object]] = [
        ["", f"all {kind}", *summary[kind].values(), sum(summary[kind].values()), ""]
        for kind in ("videos", "frames")
    ]
    for number, name in list(enumerate(summary["classes"]))[1:]:
        bar = "#" * -(-BAR_WIDTH * frames[name] // most)
        rows.append([number, name, *(each[name] for each in by_split.values()), frames[name], bar])
    print_table(["id", "frames with", *by_split, "total", ""], rows, summary["name"])
    for source, count in summary["sources"].items():
        unlabelled = ", ".join(summary["unlabelled"].get(source, []))
        print(f"Source {source}: {count:,} frames" + (unlabelled and f"; unlabelled: {unlabelled}"))
    if summary["folds"]:
        print(f"Folds: 0 to {summary['folds'] - 1}, chosen with --set data.fold=N")
    if summary["tasks"]:
        print(f"Tasks: {', '.join(summary['tasks'])}")


@app.command()
def show(
    name: NameArgument,
    fold: Annotated[int | None, Option(help="Show this fold's splits.")] = None,
    out: Annotated[
        Path | None, Option(help="A folder for the pictures; by default, the dataset's own.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Count frames per split and class, and draw the long tail and a contact sheet."""
    from surg.data.phantom import find_dataset
    from surg.data.store.preview import write_previews
    from surg.data.store.summary import summarise

    dataset = find_dataset(name)
    summary = {"name": name, **summarise(dataset, fold)}
    pictures = write_previews(dataset, out or dataset.folder / "previews", fold)
    _print_summary(summary | {key: str(path) for key, path in pictures.items()}, as_json)
    if not as_json:
        print(f"Long tail: {pictures['long_tail']}\nContact sheet: {pictures['contact_sheet']}")


@app.command("list")
def list_(as_json: JsonOption = False) -> None:
    """List the datasets, with their size on disk and the sweeps that use them."""
    from surg.data.store.summary import list_datasets

    datasets = list_datasets()
    if as_json:
        print_json({"datasets": datasets})
    elif not datasets:
        print("There are no datasets yet. To add one: surg data import SOURCE --name NAME")
    else:
        rows = [
            [
                each["name"] or f"(earlier version {each['id'][:8]})",
                *(each.get(key, "") for key in ("frames", "classes")),
                f"{each.get('bytes', 0) / 1e6:,.0f}",
                each.get("problem") or ", ".join(each["sources"]),
                ", ".join(each["sweeps"]),
            ]
            for each in datasets
        ]
        print_table(["name", "frames", "classes", "MB", "sources", "sweeps"], rows)


@app.command()
def remove(
    name: NameArgument,
    force: Annotated[bool, Option("--force", help="Remove it although sweeps use it.")] = False,
) -> None:
    """Delete a dataset from the store. The files that it was imported from stay."""
    from surg.data.store.catalog import remove_dataset

    remove_dataset(name, force=force)
    print(f"Removed '{name}'.", file=sys.stderr)


@app.command("class-map")
def print_class_map(name: Annotated[str, Argument()] = "benchmark18") -> None:
    """Print a built-in class map, to save, edit and give to `import --class-map`."""
    from surg.data.class_map import class_map_path
    from surg.data.readers.files import read_text

    print(read_text(class_map_path(name)), end="")
