"""Make `home.tar.xz` and `answers.json`: a SURG_HOME of release e274b21, and its own answers.

The archive stands for what users have on disk, so never make it again with later code. A later
release gets an archive of its own. This one was made in a checkout of e274b21, with:

    cd /srv/surg/release
    PYTHONPATH=. python make_home.py /srv/surg/home OUTPUT_FOLDER

MLflow stores the home's absolute path, so choose one that says nothing about the machine.
"""

import io
import json
import lzma
import os
import signal
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

import surg
from surg.errors import UserError

SURG = [sys.executable, "-c", "from surg.cli.main import main; main()"]
COLOURS = {
    "hook": (40, 220, 40),
    "grasper": (40, 60, 240),
    "scissors": (240, 240, 60),
    "clipper": (250, 250, 250),
}
OLD_CLASSES = ["hook", "grasper", "scissors"]
FRAME_COUNTS = {"train": 24, "val": 8, "test": 4}
PROMPT = "The hook"

# float32, so that the sweeps continue on a CPU without bfloat16 too.
SURGCSS = {
    "precision": "float32",
    "data.size": [32, 64],
    "data.task": "2-1",
    "model.backbone": "test_resnet",
    "model.weights": "random",
    "model.channels": 8,
    "base.max_updates": 150,
    "incremental.max_updates": 20,
    # An unchanged backbone takes no more room in the archive.
    "incremental.backbone_lr_scale": 0.0,
    "inpaint.count": 4,
    "blend.samples": 16,
    "rebalance.max_updates": 60,
}
ROSIS = {
    "precision": "float32",
    "data.size": [32, 64],
    "model.swin_width": 8,
    "model.width": 16,
    "train.batch_size": 4,
    "train.max_updates": 250,
    "train.lr": 0.003,
    # Fixed, so that all trials share one network.
    "train.kinds": ["name", "description", "location"],
    "train.negative_ratio": 1.0,
    "model.token_count": 10,
}
# TP-SIS has a network of its own. The other text-prompted families share that of RoSIS.
TPSIS = {
    "precision": "float32",
    "data.size": [32, 64],
    "model.family": "tpsis",
    "model.width": 16,
    "train.batch_size": 4,
    "train.max_updates": 250,
}
TPSIS_SPACE = """
recipe: rosis
objective: {metric: val/isi_iou, direction: maximize}
params:
  combine.mask_threshold: {low: 0.2, high: 0.8}
"""


def options(values):
    return [f"--set={key}={json.dumps(value)}" for key, value in values.items()]


def sweep_command(space, name, values):
    common = ["--data", "bars", "--preset", "demo", "--concurrency", "1"]
    return ["sweep", space, "--name", name, *common, *options(values)]


SWEEPS = {
    "finished": sweep_command("dwf", "finished", SURGCSS),
    "interrupted": sweep_command("cdl", "interrupted", SURGCSS),
    "prompted": sweep_command("prompt", "prompted", ROSIS),
}


def run(*words):
    print("surg", *words[:4], file=sys.stderr)
    done = subprocess.run([*SURG, *map(str, words), "--json"], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def draw_frame(shown, labelled, rng):
    """Draw a coloured bar for each of up to two classes. Return the image and its mask."""
    tissue = rng.integers([120, 30, 30], [180, 70, 70], (4, 8, 3), dtype=np.uint8)
    image = tissue.repeat(16, axis=0).repeat(16, axis=1)
    mask = np.zeros(image.shape[:2], np.uint8)
    for side, name in zip(rng.permutation(2), shown, strict=False):
        top, left = rng.integers(2, 30), 64 * side + rng.integers(2, 14)
        bar = np.s_[top : top + 32, left : left + 48]
        image[bar] = COLOURS[name]
        if name in labelled:
            mask[bar] = labelled.index(name) + 1
    return Image.fromarray(image), Image.fromarray(mask)


def import_bars(name, labelled, choose_classes, folder, rng):
    folder.mkdir()
    rows = ["image,mask,video,split"]
    for split, count in FRAME_COUNTS.items():
        for number in range(count):
            image, mask = draw_frame(choose_classes(), labelled, rng)
            stem = f"{name}_{split}{number}"
            image.save(folder / f"{stem}.png")
            mask.save(folder / f"{stem}_mask.png")
            rows.append(f"{stem}.png,{stem}_mask.png,{name}_{split}{number % 2},{split}")
    (folder / "frames.csv").write_text("\n".join(rows))
    classes = [f"{number},{each}" for number, each in enumerate(["background", *labelled])]
    (folder / "classes.csv").write_text("\n".join(["id,name", *classes]))
    run("data", "import", folder / "frames.csv", "--name", name)


def kill_during_a_trial(name):
    """Run a sweep, and kill it with SIGKILL once two trials are complete and another runs."""
    driver = psutil.Popen([*SURG, *SWEEPS[name], "--trials", "50"])
    while driver.poll() is None:
        time.sleep(0.05)
        with suppress(UserError):  # the sweep does not exist yet
            states = [trial["state"] for trial in surg.status(name)["trials"]]
            if states.count("COMPLETE") >= 2 and "RUNNING" in states:
                break
    processes = [driver, *driver.children(recursive=True)]
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGKILL)
    driver.wait()
    assert "WAITING" in [trial["state"] for trial in surg.status(name)["trials"]]


def predict(model, frame, *extra):
    """Return the label map as rows of digits, and the command's own summary."""
    with tempfile.TemporaryDirectory() as folder:
        summary = run("predict", model, frame, "--out", Path(folder, "out"), *extra)
        labels = np.asarray(Image.open(Path(folder, "out", "labels", frame.name)))
    return ["".join(map(str, row)) for row in labels], summary


def record_answers(frame):
    models = ["finished", "prompted", "tpsis"]
    found, summary = predict("prompted", frame, "--prompt", PROMPT)
    return {
        "commands": SWEEPS,
        "datasets": run("data", "list")["datasets"],
        "cache": run("cache", "status"),
        "status": {name: run("status", name) for name in [*models, "interrupted"]},
        "versions": run("models", "list")["versions"],
        "models": {name: run("models", "show", name) for name in models},
        "labels": {name: predict(name, frame)[0] for name in models},
        "prompt": {"text": PROMPT, "labels": found, "existence": summary["existence"]},
    }


def pack(home, archive):
    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with closing(sqlite3.connect(home / "mlflow" / "mlflow.db")) as database:
        database.execute("VACUUM")
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as tar:
        tar.add(home, "home", filter=anonymous)
    archive.write_bytes(lzma.compress(packed.getvalue(), preset=9 | lzma.PRESET_EXTREME))


def main(home, out):
    home.mkdir(mode=0o700)
    os.environ.update(SURG_HOME=str(home), USER="user", LOGNAME="user", OMP_NUM_THREADS="1")
    rng = np.random.default_rng(0)

    def two_old_classes():
        return rng.permutation(OLD_CLASSES)[:2]

    def clipper_and_an_old_class():
        return ["clipper", rng.choice(OLD_CLASSES)]

    with tempfile.TemporaryDirectory(dir=home.parent) as folder:
        import_bars("bars", OLD_CLASSES, two_old_classes, Path(folder, "bars"), rng)
        import_bars("clipper", ["clipper"], clipper_and_an_old_class, Path(folder, "clipper"), rng)
    draw_frame(["hook", "scissors"], [], rng)[0].save(out / "frame.png")

    run(*SWEEPS["finished"], "--trials", 4)
    run("promote", "finished")
    run(*SWEEPS["prompted"], "--trials", 3)
    run("promote", "prompted")
    with tempfile.TemporaryDirectory(dir=home.parent) as folder:
        (space := Path(folder, "tpsis.yaml")).write_text(TPSIS_SPACE)
        run(*sweep_command(space, "tpsis", TPSIS), "--trials", 2)
    run("promote", "tpsis")
    kill_during_a_trial("interrupted")

    pack(home, out / "home.tar.xz")  # first, since later commands may write to the home
    answers = record_answers(out / "frame.png")
    (out / "answers.json").write_text(json.dumps(answers, indent=1) + "\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
