"""Real sweeps and promotions, made in this process."""

import io
from fractions import Fraction

import av
import numpy as np
from PIL import Image

from surg.data.phantom import CLASSES
from surg.data.store.catalog import LabelledFrame, open_dataset, remove_dataset, write_dataset
from surg.execution.task import Task
from surg.execution.worker import run_task
from surg.pipeline.runner import Runner
from surg.registry.versions import Registry
from surg.search.define import define_sweep
from surg.search.mlflow_sync import sync_to_mlflow
from surg.search.record import drive_sweep, open_sweep
from surg.search.space import Space
from surg.search.winner import promote_sweep
from tests.support import TINY

# Long enough that the model predicts instruments, and that fusion changes its score.
LEARNING = TINY | {"base.max_updates": 80, "rebalance.max_updates": 40, "precision": "float32"}
FUSIONS = [{"fuse.mode": "replace", "fuse.top_k": share} for share in (0.01, 0.5, 0.95)]
ROSIS = {"data.size": [32, 64], "train.max_updates": 3, "precision": "float32"}
SHORT = {
    key: value
    for key, value in LEARNING.items()
    if key.startswith(("incremental", "blend", "rebalance", "precision"))
}
SHORT_OPTIONS = [part for key, value in SHORT.items() for part in ("--set", f"{key}={value}")]
OLD = ["grasper", "hook"]


def fill_sweep(
    name, trials=FUSIONS, *, data="tiny", recipe="surgcss", values=LEARNING, objective="val/miou"
):
    space = Space(recipe=recipe, objective={"metric": objective}, configurations=trials)
    return run_trials(name, define_sweep(space, data, "demo", values), trials)


def run_trials(name, definition, trials, tamper=lambda outcome: None):
    with drive_sweep(name, definition) as record:
        for params in trials:
            trial = record.begin(params)
            task = Task(
                number=trial.number,
                pipeline=definition.pipeline,
                values=definition.trial_values(params),
                dataset_id=definition.dataset_id,
                metric=definition.space.objective.metric,
                precision="float32",
            )
            outcome = run_task(Runner(), task)
            assert not outcome.error, outcome.traceback
            tamper(outcome)
            record.end(trial.number, outcome)
    sync_to_mlflow(record := open_sweep(name))
    return record


def ranked(sweep):
    """Trial numbers, best first."""
    trials = sorted(open_sweep(sweep).trials(), key=lambda trial: -trial.value)
    assert len({trial.value for trial in trials}) == len(trials)
    return [trial.number for trial in trials]


def frames_of(dataset, split):
    rows = [row for row, name in enumerate(dataset.splits()) if name == split]
    return np.stack([np.asarray(dataset.image(row)) for row in rows])


def labelling(name, classes, splits=("train", "val", "test"), rename=str, move=str):
    """The tiny phantom, with masks of these classes alone."""
    tiny, table = open_dataset("tiny"), np.zeros(256, np.uint8)
    table[[CLASSES.index(each) for each in classes]] = range(1, len(classes) + 1)
    frames = []
    for row, split in enumerate(tiny.splits()):
        if split in splits:
            Image.fromarray(table[np.asarray(tiny.mask(row))]).save(mask := io.BytesIO(), "PNG")
            place = {"video": tiny.index["video"][row].as_py(), "split": move(split)}
            pixels = {"image": tiny.encoded(row)[0], "mask": mask.getvalue()}
            frames.append(LabelledFrame(name=str(row), source="phantom", **place, **pixels))
    return write_dataset(name, ["background", *map(rename, classes)], frames)


def promote_parent():
    """It had one step and no rebalancing. Its frames are gone."""
    if "parent" not in Registry().names:
        labelling("old", OLD)
        fill_sweep(
            "parent",
            [{}],
            data="old",
            values=LEARNING | {"data.task": "2-1", "rebalance.enabled": False},
        )
        promote_sweep("parent")
        remove_dataset("old", force=True)
        labelling("held-out", OLD[::-1], ("val", "test"), rename=str.upper)
        labelling("scissors", ["scissors"])
    return "models:/parent@champion"


def write_video(path, frames, times=None, codec="libx264", pixels="yuv420p", turn=0, **options):
    with av.open(path, "w", options=options) as container:
        video = container.add_stream(codec, 25)
        video.height, video.width = frames[0].shape[:2]
        video.pix_fmt = pixels
        if times:
            video.codec_context.time_base = Fraction(1, 1000)
        if turn:
            video.set_display_rotation(turn)
        for at, image in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "rgb24")
            frame.pts = times[at] if times else at
            container.mux(video.encode(frame))
        container.mux(video.encode(None))
    return path
