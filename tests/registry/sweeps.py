"""Helpers that make real sweeps, datasets and promoted models in this process, without Ray."""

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
from surg.search.mlflow_sync import sync_to_mlflow
from surg.search.record import open_as_driver, open_sweep
from surg.search.space import Space
from surg.search.space_loading import define_sweep
from surg.search.trial_promotion import promote_sweep
from tests.support import TINY

# Long enough that the model predicts instruments, and that fusion changes its score.
TRAINED = TINY | {"base.max_updates": 80, "rebalance.max_updates": 40, "precision": "float32"}
FUSIONS = [{"fuse.mode": "replace", "fuse.top_k": share} for share in (0.01, 0.5, 0.95)]
# With these thresholds even an untrained model predicts instruments, and so can be promoted.
ROSIS = {
    "data.size": [32, 64],
    "train.max_updates": 3,
    "combine.threshold": 0,
    "combine.mask_threshold": 0,
    "precision": "float32",
}
QUICK_TEACHING = {
    key: value
    for key, value in TRAINED.items()
    if key.startswith(("incremental", "blend", "rebalance", "precision"))
}
QUICK_TEACHING_OPTIONS = [
    part for key, value in QUICK_TEACHING.items() for part in ("--set", f"{key}={value}")
]
OLD_CLASSES = ["grasper", "hook"]


def run_sweep_in_process(
    name, trials=FUSIONS, *, data="tiny", recipe="surgcss", values=TRAINED, objective="val/miou"
):
    """Define a sweep of these configurations, run them, and return its record."""
    space = Space(recipe=recipe, objective={"metric": objective}, configurations=trials)
    return run_trials(name, define_sweep(space, data, "demo", values), trials)


def run_trials(name, definition, trials, edit_outcome=lambda outcome: None):
    with open_as_driver(name, definition) as record:
        for params in trials:
            trial = record.begin(params)
            task = Task(
                number=trial.number,
                pipeline=definition.pipeline,
                values=definition.trial_values(params),
                dataset_id=definition.dataset_id,
                metric=definition.space.objective.metric,
                user_files=definition.user_files,
                precision="float32",
            )
            outcome = run_task(Runner(), task)
            assert not outcome.error, outcome.traceback
            edit_outcome(outcome)
            record.end(trial.number, outcome)
    sync_to_mlflow(record := open_sweep(name))
    return record


def trials_best_first(sweep):
    """Return a sweep's trial numbers, best first."""
    trials = sorted(open_sweep(sweep).trials(), key=lambda trial: -trial.value)
    assert len({trial.value for trial in trials}) == len(trials)
    return [trial.number for trial in trials]


def frames_of(dataset, split):
    rows = [row for row, name in enumerate(dataset.splits()) if name == split]
    return np.stack([np.asarray(dataset.image(row)) for row in rows])


def make_labelled_subset(name, classes, splits=("train", "val", "test"), rename=str, move=str):
    """Store a copy of the tiny phantom whose masks label only these classes.

    `rename` changes each class's name, and `move` each frame's split.
    """
    tiny = open_dataset("tiny")
    table = np.zeros(256, np.uint8)
    table[[CLASSES.index(each) for each in classes]] = range(1, len(classes) + 1)
    frames = []
    for row, split in enumerate(tiny.splits()):
        if split not in splits:
            continue
        mask = io.BytesIO()
        Image.fromarray(table[np.asarray(tiny.mask(row))]).save(mask, "PNG")
        frame = LabelledFrame(
            name=str(row),
            source="phantom",
            video=tiny.index["video"][row].as_py(),
            split=move(split),
            image=tiny.encoded(row)[0],
            mask=mask.getvalue(),
        )
        frames.append(frame)
    return write_dataset(name, ["background", *map(rename, classes)], frames)


def promote_parent():
    """Promote a model to teach, and return its URI.

    It has one step and no rebalancing, and its training frames are removed afterwards.
    """
    if "parent" not in Registry().names:
        make_labelled_subset("old", OLD_CLASSES)
        run_sweep_in_process(
            "parent",
            [{}],
            data="old",
            values=TRAINED | {"data.task": "2-1", "rebalance.enabled": False},
        )
        promote_sweep("parent")
        remove_dataset("old", force=True)
        make_labelled_subset("held-out", OLD_CLASSES[::-1], ("val", "test"), rename=str.upper)
        make_labelled_subset("scissors", ["scissors"])
    return "models:/parent@champion"


def write_video(path, frames, times=None, codec="libx264", pixels="yuv420p", turn=0, **options):
    with av.open(path, "w", options=options) as container:
        video = container.add_stream(codec, 25)
        encoder = video.codec_context
        encoder.height, encoder.width = frames[0].shape[:2]
        encoder.pix_fmt = pixels
        if times:
            encoder.time_base = Fraction(1, 1000)
        if turn:
            video.set_display_rotation(turn)
        for index, image in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "rgb24")
            frame.pts = times[index] if times else index
            container.mux(video.encode(frame))
        container.mux(video.encode(None))
    return path
