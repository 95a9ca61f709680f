"""The registry's part in teaching: stores a model's memory, and starts `--from MODEL` with it."""

from surg.continual.teaching_data import TeachingData
from surg.data.phantom import find_dataset
from surg.data.store.catalog import dataset_names, open_dataset
from surg.data.store.dataset import Dataset
from surg.digests import json_digest
from surg.engine.dotted_keys import Values, flatten
from surg.engine.stage import with_ancestors
from surg.errors import UserError
from surg.inference.bundle import open_bundle, read_bundle_metadata
from surg.models.build import BACKBONE_FILE, HEAD_FILE
from surg.models.network import EncoderSpec
from surg.pipeline.recipe import Recipe
from surg.pipeline.runner import Runner
from surg.progress import ReportProgress, console
from surg.rebalance.memory_store import find_stored_file, store_file
from surg.recipes.surgcss.base_recipe import ClassIncrementalRecipe
from surg.recipes.surgcss.inpaint import BACKGROUNDS_FILE
from surg.recipes.surgcss.memory import CUTOUTS_FILE
from surg.recipes.surgcss.ridge import SUMS_FILE
from surg.recipes.teach.recipe import ParentSettings, Teach
from surg.recipes.teach.user_code import store_parent_classes
from surg.registry.lineage import LINEAGE_FILE, Lineage
from surg.registry.versions import BUNDLE_PATH, fetch_model
from surg.training.device import Precision

# Of the new data's name within the joined dataset's, which is part of a sweep's default name.
MAX_NAME_LENGTH = 60


def store_memory(
    recipe: Recipe, dataset: Dataset, precision: Precision, runner: Runner
) -> dict[str, str]:
    """Store a model's cut-outs and backgrounds, and return their digests for `Lineage.memory`.

    They are computed if need be. A model that is not class-incremental has none, and neither has
    one that ridge fitted.
    """
    if not isinstance(recipe, ClassIncrementalRecipe) or recipe.incremental.is_ridge:
        return {}
    plan = recipe.with_memory().full_plan(dataset, precision, diagnose=False)
    entries = runner.run(with_ancestors(plan, ["memory", "inpaint"])).entries
    return {
        "cutouts": store_file(entries["memory"].path(CUTOUTS_FILE)),
        "backgrounds": store_file(entries["inpaint"].path(BACKGROUNDS_FILE)),
    }


def prepare_teaching(
    model: str, data: str, eval_data: str | None, report: ReportProgress
) -> tuple[str, Values]:
    """Join the new data and the evaluation data into one dataset, to teach a promoted model.

    Return that dataset's name, and the overrides that turn a SurgCSS recipe into `teach`.
    """
    new_data = (data, find_dataset(data))
    evaluation = (eval_data, find_dataset(eval_data)) if eval_data else None
    with fetch_model(model) as folder:
        bundle = folder / BUNDLE_PATH
        metadata = read_bundle_metadata(bundle)
        size = metadata["size"]
        lineage = Lineage.read(folder / LINEAGE_FILE)
        is_ridge = (bundle / SUMS_FILE).is_file()
        if not is_ridge:
            _check_has_memory(model, lineage)
        teaching_data = TeachingData(open_bundle(bundle), new_data, evaluation)
        parent = ParentSettings(
            name=lineage.origin,
            size=size,
            known=tuple(teaching_data.known),
            new=tuple(teaching_data.new),
            code=store_parent_classes(bundle),
            backbone=store_file(bundle / BACKBONE_FILE),
            frozen=EncoderSpec.from_json(metadata["backbone"]).frozen,
            head=store_file(bundle / HEAD_FILE),
            sums=store_file(bundle / SUMS_FILE) if is_ridge else "",
            postprocess=metadata.get("postprocess", {}),  # release 0.1.0 had none
            **lineage.memory,
        )

        sources = [(name, dataset.id) for name, dataset in filter(None, (new_data, evaluation))]
        digest = json_digest([parent.backbone, parent.head, teaching_data.classes, sources])
        joined_name = f"{data[:MAX_NAME_LENGTH]}.teach-{digest[:8]}"
        if joined_name in dataset_names():
            joined = open_dataset(joined_name)
        else:
            joined = teaching_data.store(joined_name, report)

    new_classes = ", ".join(teaching_data.classes[class_id] for class_id in teaching_data.new)
    console.print(f"Teaching {new_classes}, on the joined dataset '{joined_name}'.", *joined.notes)
    overrides = {
        "pipeline": Teach.pipeline,
        "data.size": size,
        "parent": parent.model_dump(mode="json"),
    }
    if is_ridge:
        overrides["incremental.method"] = "ridge"
    return joined_name, flatten(overrides)


def _check_has_memory(model: str, lineage: Lineage) -> None:
    """Raise UserError unless the model has a memory, and its files are intact."""
    if not lineage.memory:
        raise UserError(
            f"{model} has no memory to teach from. --from takes a class-incremental model; "
            f"see: surg models show {model}"
        )
    for digest in lineage.memory.values():
        find_stored_file(digest)
