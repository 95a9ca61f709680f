"""`--from`: from a promoted model and new frames, to a dataset and a recipe's values."""

from surg.continual.teaching_data import TeachingData
from surg.data.phantom import find_dataset
from surg.data.store.catalog import dataset_names, open_dataset
from surg.digests import json_digest
from surg.engine.dotted_keys import Values, flatten
from surg.errors import UserError
from surg.inference.bundle import open_bundle, read_bundle_metadata
from surg.models.build import BACKBONE_FILE, HEAD_FILE
from surg.progress import ReportProgress, console
from surg.recipes.teach.memory_store import find_file, store_file
from surg.recipes.teach.recipe import Parent, Teach
from surg.registry.lineage import LINEAGE_FILE, Lineage
from surg.registry.versions import BUNDLE_PATH, fetched_model

LONGEST_STEM = 60  # of the joined dataset's name, which is part of a sweep's default name


def prepare_teaching(
    model: str, data: str, eval_data: str | None, report: ReportProgress
) -> tuple[str, Values]:
    """The name of the joined dataset, and the overrides that turn SurgCSS into teaching."""
    new = (data, find_dataset(data))
    evaluation = (eval_data, find_dataset(eval_data)) if eval_data else None
    with fetched_model(model) as folder:
        bundle = folder / BUNDLE_PATH
        facts, lineage = read_bundle_metadata(bundle), Lineage.read(folder / LINEAGE_FILE)
        if not lineage.memory:
            raise UserError(
                f"{model} has no memory to teach from. --from takes a class-incremental model; "
                f"see: surg models show {model}"
            )
        for digest in lineage.memory.values():
            find_file(digest)
        syllabus = TeachingData(open_bundle(bundle), new, evaluation)
        parent = Parent(
            name=f"trial {lineage.trial} of the sweep '{lineage.sweep}'",
            size=facts["size"],
            known=tuple(syllabus.known),
            new=tuple(syllabus.new),
            backbone=store_file(bundle / BACKBONE_FILE),
            head=store_file(bundle / HEAD_FILE),
            **lineage.memory,
        )
        sources = [(name, dataset.id) for name, dataset in filter(None, (new, evaluation))]
        identity = json_digest([parent.backbone, parent.head, syllabus.classes, sources])
        name = f"{data[:LONGEST_STEM]}.teach-{identity[:8]}"
        joined = open_dataset(name) if name in dataset_names() else syllabus.store(name, report)
    learned = ", ".join(syllabus.classes[class_id] for class_id in syllabus.new)
    console.print(f"Teaching {learned}, on the joined dataset '{name}'.", *joined.notes)
    values = {"pipeline": Teach.pipeline, "data.size": facts["size"]}
    return name, values | flatten({"parent": parent.model_dump(mode="json")})
