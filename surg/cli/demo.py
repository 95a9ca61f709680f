"""`surg demo`: sweeps, promotes and predicts on the phantom."""

from pathlib import Path
from typing import Annotated

from typer import Option

from surg.cli import models, predict, sweep
from surg.cli.options import SetOption

SWEEP_NAME = "demo"


def demo(
    out: Annotated[Path, Option(help="The folder for the predicted overlay.")] = Path("out"),
    trials: Annotated[int, Option(min=1, help="Trials of the sweep.")] = 30,
    assignments: SetOption = None,
) -> None:
    """Sweep, promote and predict on generated frames. It downloads nothing."""
    from surg.data.phantom import NAME, PHANTOM_WARNING, first_test_frame
    from surg.inference.inputs import create_output_folders

    create_output_folders(out)  # first, so that a wrong --out fails before the sweep
    print(PHANTOM_WARNING)
    sweep.sweep("dwf", data=NAME, name=SWEEP_NAME, trials=trials, assignments=assignments)
    models.promote(SWEEP_NAME)
    frame = out / "phantom-frame.png"
    first_test_frame().save(frame)
    predict.predict(f"models:/{SWEEP_NAME}@champion", frame, out)
    print("Browse the trials with: surg ui")
