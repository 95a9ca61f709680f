"""Record short CPU loss curves, and compare them with the committed ones.

After a deliberate change to training, raise the stage's or the method's `version`, and run:

    python -m tests.loss_curves.record
"""

import json
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import get_args

import pytest
import torch
from safetensors.torch import load_file

from surg.continual.methods import find_method, method_names
from surg.data.phantom import make_phantom
from surg.engine.cache import StageCache
from surg.engine.stage import with_ancestors
from surg.pipeline.loading import build_recipe, resolve_recipe
from surg.pipeline.runner import Runner
from surg.pipeline.workspace import Workspace
from surg.rosis.architecture import Family

COMMAND = "make loss-curves"
CURVES_FOLDER = Path(__file__).parent / "curves"

# AVX-512 and AVX2 kernels differ by 3e-5. Other rounding can flip a ReLU, which gave up to 2e-3.
RELATIVE_TOLERANCE = 5e-3
ABSOLUTE_TOLERANCE = 1e-6
# PLOP accepts the pixels below a median uncertainty, so the same flip moved its loss by 6%.
# The cases that train as PLOP and accept every pixel hold its terms to the usual tolerance.
CASE_TOLERANCES = {"method-plop": 0.15}
ACCEPT_EVERY_PIXEL = {"loss": "plop", "plop.min_threshold": 1.0}

SURGCSS = {
    "data.size": [32, 64],
    "data.task": "4-1",  # two increments, so the second shows what the first saved and carried
    "model.backbone": "test_resnet",
    "model.channels": 8,
    # AdamW turns rounding noise in near-zero gradients into full steps, which moved some terms
    # by 4% between CPUs. The default rebalancing and the text-prompted families still use it.
    "base.optimizer": "sgd",
    "base.lr": 0.1,
    "base.backbone_lr_scale": 0.02,  # a fast-moving backbone amplifies rounding differences
    "base.max_updates": 8,
    "base.flip": True,
    "base.warp": 0.25,
    "incremental.optimizer": "sgd",
    "incremental.lr": 0.001,
    "incremental.backbone_lr_scale": 0.05,
    "incremental.max_updates": 4,
    "incremental.flip": True,
    "incremental.warp": 0.25,
    "memory.per_class": 2,
    "inpaint.count": 4,
    "blend.samples": 16,
    "rebalance.max_updates": 5,
}
SEGMENT = {
    "data.size": [32, 64],
    "model.backbone": "test_resnet",
    "model.channels": 8,
    "train.optimizer": "sgd",
    "train.lr": 0.05,
    "train.backbone_lr_scale": 0.02,
    "train.max_updates": 6,
    "train.loss": "cross_entropy+dice+0.5*focal",
    "train.coarse_loss": True,
    "train.sampling": "sqrt",
    "train.flip": True,
    "train.warp": 0.25,
    "train.colour": 0.3,
}
FROZEN_ENCODER = {"model.frozen": True, "model.decoder": "conv", "model.dropout": 0.3}
ROSIS = {
    "data.size": [64, 64],
    "model.swin_width": 8,
    "model.width": 16,
    "model.drop_path": 0.1,
    "train.batch_size": 4,
    "train.lr": 3e-4,
    "train.max_updates": 4,
    "train.flip": True,
    "train.crop": 0.7,
}
PUBLISHED_REBALANCING = {
    "blend.mode": "class_aware",
    "blend.scale": 1.3,
    "blend.shift": None,
    "blend.colour_match": 0.0,
    "rebalance.optimizer": "sgd",
    "rebalance.decay": "poly",
    "rebalance.freeze_norm": False,
    "rebalance.dice": 0.0,
    "rebalance.coarse_loss": False,
}
MUON = {"train.optimizer": "muon", "model.channels": 16}  # narrower layers would be left to AdamW
# Stage → the stage whose head it starts from.
STARTS_FROM = {"incremental-1": "base", "incremental-2": "incremental-1", "fuse": "rebalance"}


def built_in_methods():
    return [name for name in method_names() if find_method(name)[0].__module__.startswith("surg.")]


def method_case(method, **options):
    settings = {
        "incremental.method": method,
        # With frozen statistics the student starts equal to its teacher, and the feature terms
        # are mostly rounding noise. The rebalancing cases cover frozen statistics.
        "incremental.freeze_norm": False,
        "rebalance.enabled": False,
    }
    settings |= {f"incremental.options.{name}": value for name, value in options.items()}
    return "surgcss", SURGCSS | settings


def family_case(family, **switches):
    settings = {f"model.{name}": value for name, value in switches.items()}
    return "rosis", ROSIS | {"model.family": family} | settings


# Case name → the pipeline, and the settings that override its demo preset.
CASES = {
    **{f"method-{method}": method_case(method) for method in built_in_methods()},
    "method-ewc": method_case("ewc", penalty=20),  # SGD diverges at the default
    # At the default floor, MBS ignores nearly all the background of so weak a teacher.
    "method-mbs": method_case("mbs", background_floor=0.2),
    # Ridge has no losses, so its case records only how far each step moves the classifier.
    "method-ridge": ("surgcss", method_case("ridge", features=64)[1] | {"model.frozen": True}),
    "method-cat_sd-replay": method_case("cat_sd", replay=2),
    "method-ewf-plop": method_case("ewf", **ACCEPT_EVERY_PIXEL),
    "method-nest-plop": method_case("nest", **ACCEPT_EVERY_PIXEL),
    "rebalance-default": ("surgcss", SURGCSS),
    "rebalance-published": ("surgcss", SURGCSS | PUBLISHED_REBALANCING),
    "rebalance-replay": ("surgcss", SURGCSS | {"replay.enabled": True}),
    "rebalance-leftovers": ("surgcss", SURGCSS | {"rebalance.ignore_leftovers": True}),
    "rebalance-features": ("surgcss", SURGCSS | {"model.frozen": True, "memory.features": True}),
    "segment-trained": ("segment", SEGMENT),
    "segment-frozen": ("segment", SEGMENT | FROZEN_ENCODER),
    "segment-muon": ("segment", SEGMENT | FROZEN_ENCODER | MUON),
    **{f"family-{family}": family_case(family) for family in get_args(Family)},
    "family-tpsis-full": family_case("tpsis", mix_prompts=True, reconstruction=True),
}


class Recorder:
    """Runs cases on one dataset and one stage cache, so that they share their base step."""

    def __init__(self, cache_folder):
        self.dataset = make_phantom("loss-curves", {"train": 6, "val": 1, "test": 1})
        self.runner = Runner(StageCache(cache_folder), Workspace(torch.device("cpu")))

    def record(self, case):
        """Run a case, and return each training stage's versions and curves, by stage name."""
        pipeline, overrides = CASES[case]
        resolved = resolve_recipe(
            pipeline, preset="demo", default_preset="demo", overrides=overrides
        )
        plan = build_recipe(*resolved).plan(self.dataset, "float32")
        if pipeline in ("rosis", "segment"):
            plan = with_ancestors(plan, ["train"])
        entries = self.runner.run(plan).entries

        stages = {}
        for name, entry in entries.items():
            curves = {
                term: [loss for _update, loss in points]
                for term, points in entry.manifest.curves.items()
            }
            # So few updates hardly move an increment's loss, and DWF has none. The distance that
            # the weights moved shows a changed learning rate, gradient or fusion.
            if name in STARTS_FROM:
                start = entries[STARTS_FROM[name]]
                curves["head_distance"] = [head_distance(start, entry)]
            if curves:
                stages[name] = {"versions": stage_versions(plan, name), "curves": curves}
        return stages


def head_distance(start, end):
    """Return the L2 distance between two stages' heads, without biases, statistics or new rows."""
    start_head = load_file(start.path("head.safetensors"))
    end_head = load_file(end.path("head.safetensors"))
    differences = [
        (end_head[name][: len(weight)] - weight).flatten()
        for name, weight in start_head.items()
        if name.endswith("weight")
    ]
    return torch.cat(differences).norm().item()


def stage_versions(plan, name):
    """List the versions of a stage, of the stages that it depends on, and of their methods."""
    versions = []
    for node in with_ancestors(plan, [name]):
        version = f"{node.name} {node.stage.version}"
        if hasattr(node.stage, "method_version"):
            version += f" ({node.stage.method} {node.stage.method_version})"
        versions.append(version)
    return ", ".join(sorted(versions))


def curves_path(case):
    return CURVES_FOLDER / f"{case}.json"


def read_curves(case):
    """Return a case's committed stages; none if it has no file."""
    path = curves_path(case)
    return json.loads(path.read_text()) if path.exists() else {}


def write_curves(case, stages):
    """Write a case's file, with six significant digits and one curve per line."""
    rounded = json.loads(json.dumps(stages), parse_float=lambda text: float(f"{float(text):.6g}"))
    text = json.dumps(rounded, indent=2)
    text = re.sub(r"\[[^]]*\]", lambda curve: json.dumps(json.loads(curve[0])), text)
    curves_path(case).write_text(text + "\n")


def changed_curves(committed, recorded, tolerance):
    """Describe each curve of one stage that is new, gone, or outside the tolerance."""
    changes = []
    for term in committed | recorded:
        before, now = committed.get(term, []), recorded.get(term, [])
        if now != pytest.approx(before, rel=tolerance, abs=ABSOLUTE_TOLERANCE):
            rounded = [float(f"{value:.6g}") for value in now]
            changes.append(f"  {term}\n    committed {before}\n    now       {rounded}")
    return changes


def unversioned_change(case, committed, recorded):
    """Describe the first stage whose curves changed while its versions did not, if any."""
    tolerance = CASE_TOLERANCES.get(case, RELATIVE_TOLERANCE)
    for name, now in recorded.items():
        before = committed.get(name)
        if before is None or before["versions"] != now["versions"]:
            continue
        if changes := changed_curves(before["curves"], now["curves"], tolerance):
            return "\n".join(
                [
                    f"{case}: the curves of {name} changed, but no version did: {now['versions']}.",
                    *changes,
                    "If this is a mistake, fix it. If it is meant, raise the `version` of the "
                    "stage or method, so that the cache does not return old results, and run "
                    f"`{COMMAND}`. If only a setting or its default changed, delete "
                    f"{curves_path(case).name} and run the same command.",
                ]
            )
    return None


def same_versions(committed, recorded):
    def versions(stages):
        return {name: stage["versions"] for name, stage in stages.items()}

    return versions(committed) == versions(recorded)


def regenerate(recorder, cases):
    """Write the curves of the cases that are new or have new versions.

    Curves within the tolerance are left alone, so another CPU causes no diff.

    Returns:
        A message for each case that was refused, because it changed without a new version.
    """
    refusals = []
    for case in cases:
        committed, recorded = read_curves(case), recorder.record(case)
        if message := unversioned_change(case, committed, recorded):
            refusals.append(message)
        elif not same_versions(committed, recorded):
            write_curves(case, recorded)
            print(f"Wrote {curves_path(case).name}")
    return refusals


def main():
    torch.set_num_threads(1)
    os.environ.pop("SURG_STORAGE", None)  # a shared cache could return results of older code
    with tempfile.TemporaryDirectory() as home:
        os.environ["SURG_HOME"] = home
        refusals = regenerate(Recorder(Path(home)), CASES)
    if refusals:
        sys.exit("\n\n".join(refusals))
    print("The loss curves are up to date.")


if __name__ == "__main__":
    main()
