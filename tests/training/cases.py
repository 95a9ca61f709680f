"""A tiny plan for every trainer."""

from typing import get_args

from surg.continual.methods import method_names
from surg.data.store.catalog import open_dataset
from surg.pipeline.loading import build_recipe, recipe_values, resolve_recipe
from surg.rosis.architecture import Family
from tests.support import TINY

CASES = {
    **{
        method: ("surgcss", {"incremental.method": method, "incremental.freeze_norm": False})
        for method in method_names()
    },
    "rebalance": ("surgcss", {"rebalance.freeze_norm": False}),
    **{
        source: ("surgcss", {"inpaint.source": source, f"inpaint.{source}.steps": 1})
        for source in ("ldm", "ddpm")
    },
    **{family: ("rosis", {"model.family": family}) for family in get_args(Family)},
}


def plan_of(case, updates=1, precision="float32"):
    pipeline, values = CASES[case]
    start = (
        TINY | {"rebalance.enabled": case not in method_names(), "inpaint.source": "crop"}
        if pipeline == "surgcss"
        else {}
    )
    _, written = resolve_recipe(
        pipeline, preset="demo", default_preset="", overrides=start | values
    )
    for key in recipe_values(build_recipe(pipeline, written)):
        if key.endswith("max_updates"):
            written[key] = updates
    return build_recipe(pipeline, written).plan(open_dataset("tiny"), precision)


def without_dropout(module, inputs):
    """Each rank draws its own, so it would differ from a single worker's."""
    for name in ("p", "dropout", "drop_prob"):
        if isinstance(vars(module).get(name), float):
            setattr(module, name, 0.0)
