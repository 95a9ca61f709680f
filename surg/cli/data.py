"""`surg data`: imports and inspects datasets."""

import math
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
        Path | None, Option(help="A classes.csv, if it is not next to your frames.")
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
            help="Leave a class that SOURCE does not label out of its loss and scores. "
            "Without CLASS, all such classes.",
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
        bool, Option("--keep-empty", help="Treat COCO frames without annotations as background.")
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
    """Print a dataset's videos and frames by split and class, then its sources, folds and tasks."""
    splits = summary["class_frames_by_split"]
    rows: list[list[object]] = []
    for unit in ("videos", "frames"):
        split_counts = summary[unit].values()
        rows.append(["", f"all {unit}", *split_counts, sum(split_counts), ""])

    class_frames = summary["class_frames"]
    foreground = summary["classes"][1:]
    max_frames = max([1, *(class_frames[name] for name in foreground)])
    for class_id, name in enumerate(foreground, start=1):
        split_counts = [frames[name] for frames in splits.values()]
        bar = "#" * math.ceil(BAR_WIDTH * class_frames[name] / max_frames)
        rows.append([class_id, name, *split_counts, class_frames[name], bar])
    print_table(["id", "frames with", *splits, "total", ""], rows, summary["name"])

    for source, count in summary["sources"].items():
        line = f"Source {source}: {count:,} frames"
        if unlabelled := summary["unlabelled"].get(source):
            line += f"; unlabelled: {', '.join(unlabelled)}"
        print(line)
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
    """Count frames per split and class, and draw a chart of them and a contact sheet."""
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
        rows = [_dataset_row(dataset) for dataset in datasets]
        print_table(["name", "frames", "classes", "MB", "sources", "sweeps"], rows)


def _dataset_row(dataset: dict[str, Any]) -> list[object]:
    """Return a row of `surg data list`. An unreadable dataset has a problem, and no counts."""
    name = dataset["name"] or f"(earlier version {dataset['id'][:8]})"
    frames = dataset.get("frames", "")
    classes = dataset.get("classes", "")
    megabytes = f"{dataset.get('bytes', 0) / 1e6:,.0f}"
    sources = dataset.get("problem") or ", ".join(dataset["sources"])
    return [name, frames, classes, megabytes, sources, ", ".join(dataset["sweeps"])]


@app.command()
def remove(
    name: NameArgument,
    force: Annotated[bool, Option("--force", help="Remove it even if sweeps use it.")] = False,
) -> None:
    """Delete a dataset from the store. The files that it was imported from stay."""
    from surg.data.store.catalog import remove_dataset

    remove_dataset(name, force=force)
    print(f"Removed '{name}'.", file=sys.stderr)


@app.command("class-map")
def print_class_map(name: Annotated[str, Argument()] = "benchmark18") -> None:
    """Print a built-in class map, to save, edit and give to `import --class-map`."""
    from surg.data.importing.class_map import class_map_path
    from surg.data.readers.files import read_text

    print(read_text(class_map_path(name)), end="")
