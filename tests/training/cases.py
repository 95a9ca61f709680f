"""A tiny plan for each kind of training, for the data-parallel test and the GPU check."""

from typing import get_args

from surg.data.store.catalog import open_dataset
from surg.pipeline.loading import build_recipe, recipe_values, resolve_recipe
from surg.rosis.architecture import Family
from tests.continual.toys import TRAINED_METHODS
from tests.support import TINY

# Case name → the pipeline, and the settings that override its demo preset.
CASES = {
    **{
        method: ("surgcss", {"incremental.method": method, "incremental.freeze_norm": False})
        for method in TRAINED_METHODS
    },
    "rebalance": ("surgcss", {"rebalance.freeze_norm": False}),
    **{
        source: ("surgcss", {"inpaint.source": source, f"inpaint.{source}.steps": 1})
        for source in ("ldm", "ddpm")
    },
    "frozen": (
        "segment",
        {
            "data.size": [32, 48],
            "model.frozen": True,
            "model.decoder": "conv",
            "model.channels": 16,
            "train.optimizer": "muon",
        },
    ),
    **{family: ("rosis", {"model.family": family}) for family in get_args(Family)},
}


def plan_for_case(case, updates=1, precision="float32"):
    """Return the case's plan on the `tiny` dataset, with this many updates in each training."""
    pipeline, values = CASES[case]
    defaults = {}
    if pipeline == "surgcss":
        defaults = TINY | {
            "rebalance.enabled": case not in TRAINED_METHODS,
            "inpaint.source": "crop",
        }
    _, resolved = resolve_recipe(
        pipeline, preset="demo", default_preset="", overrides=defaults | values
    )
    for key in recipe_values(build_recipe(pipeline, resolved)):
        if key.endswith("max_updates"):
            resolved[key] = updates
    return build_recipe(pipeline, resolved).plan(open_dataset("tiny"), precision)


def disable_dropout(module, inputs):
    """Turn off a module's dropout, whose draws depend on the rank and on the device.

    Register this as a forward pre-hook for all modules.
    """
    for name in ("p", "dropout", "drop_prob"):
        if isinstance(vars(module).get(name), float):
            setattr(module, name, 0.0)
