"""`surg demo`: the main job, on the phantom."""

from pathlib import Path
from typing import Annotated

from typer import Option

from surg.cli import models, predict, sweep
from surg.cli.options import SetOption

SWEEP = "demo"


def demo(
    out: Annotated[Path, Option(help="The folder for the predicted overlay.")] = Path("out"),
    trials: Annotated[int, Option(min=1, help="Trials of the sweep.")] = 30,
    assignments: SetOption = None,
) -> None:
    """Sweep, promote and predict on generated frames. It downloads nothing."""
    from surg.data.phantom import NAME, PHANTOM_REMARK, find_dataset
    from surg.inference.inputs import claim_folders

    claim_folders(out)  # now, so that a wrong --out costs no sweep
    print(PHANTOM_REMARK)
    sweep.sweep("dwf", data=NAME, name=SWEEP, trials=trials, assignments=assignments)
    models.promote(SWEEP)
    dataset = find_dataset(NAME)
    dataset.image(dataset.splits().index("test")).save(frame := out / "phantom-frame.png")
    predict.predict(f"models:/{SWEEP}@champion", frame, out)
    print("Browse the trials with: surg ui")
