"""`surg score`: scores label maps from any tool."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from surg.cli.output import JsonOption, print_json, print_table

METRIC_TITLES = {
    "challenge_iou": "Challenge IoU",
    "isi_iou": "ISINet IoU",
    "mc_iou": "Mean class IoU",
    "miou": "mIoU (pooled pixels, with background)",
    "dice": "Dice (pooled pixels, with background)",
    "nsd": "Normalised surface distance (NSD)",
    "presence_precision": "Precision of classes predicted",
    "presence_recall": "Recall of classes present",
    "absent_area": "Area given to absent classes",
}
CLASS_TITLES = {
    "class_iou": "IoU, mean over frames",
    "iou": "IoU, pooled pixels",
    "dice": "Dice, pooled pixels",
    "nsd": "NSD",
}


def score(
    truth: Annotated[Path, Argument(metavar="TRUTH_DIR", help="True label maps.")],
    predicted: Annotated[
        Path, Argument(metavar="PREDICTED_DIR", help="Label maps of the same names and sizes.")
    ],
    classes: Annotated[
        Path | None,
        Option(help="A classes.csv. Without one, values are ids: 0 is background, 255 ignored."),
    ] = None,
    rules: Annotated[
        Literal["isinet", "tpsis"], Option(help="How frames without instruments count.")
    ] = "isinet",
    only_predicted: Annotated[
        bool, Option("--only-predicted", help="Leave out true label maps that have no prediction.")
    ] = False,
    tolerance: Annotated[
        float, Option(metavar="PIXELS", help="How far an edge may be off, for NSD.")
    ] = 10.0,
    as_json: JsonOption = False,
) -> None:
    """Score a folder of label maps: Challenge, ISINet and mean class IoU, mIoU, Dice, NSD."""
    from surg.inference.score_folders import score_folders
    from surg.progress import Progress

    with Progress() as progress:
        scores = score_folders(
            truth,
            predicted,
            classes=classes,
            rules=rules,
            only_predicted=only_predicted,
            tolerance=tolerance,
            report=progress,
        )
    if as_json:
        print_json(scores)
        return
    summary = [(title, scores[key]) for key, title in METRIC_TITLES.items() if key in scores]
    print_table([f"{scores['frames']:,} frames", "%"], summary)
    # Per-class scores have keys such as "iou/hook".
    class_names = dict.fromkeys(key.partition("/")[2] for key in scores if "/" in key)
    rows = [
        [name, *(scores.get(f"{kind}/{name}") for kind in CLASS_TITLES)] for name in class_names
    ]
    print_table(["class", *CLASS_TITLES.values()], rows)
