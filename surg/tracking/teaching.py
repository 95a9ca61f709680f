"""`--from`: from a promoted model and new frames, to a dataset and a recipe's values."""

from surg.continual.model import BACKBONE_FILE, HEAD_FILE
from surg.data.phantom import find_dataset
from surg.data.store import dataset_names, open_dataset
from surg.digests import json_digest
from surg.errors import UserError
from surg.pipeline.bundle import bundle_facts, open_bundle
from surg.pipeline.keys import Values, flatten
from surg.pipeline.teach.memories import keep, recall
from surg.pipeline.teach.recipe import Parent, Teach
from surg.pipeline.teach.syllabus import Syllabus
from surg.progress import Report, console
from surg.tracking.lineage import LINEAGE_FILE, Lineage
from surg.tracking.registry import BUNDLE_PATH, fetched_model

LONGEST_STEM = 60  # of the joined dataset's name, which is part of a sweep's default name


def prepare_teaching(
    model: str, data: str, eval_data: str | None, report: Report
) -> tuple[str, Values]:
    """The name of the joined dataset, and the overrides that turn SurgCSS into teaching."""
    new = (data, find_dataset(data))
    evaluation = (eval_data, find_dataset(eval_data)) if eval_data else None
    with fetched_model(model) as folder:
        bundle = folder / BUNDLE_PATH
        facts, lineage = bundle_facts(bundle), Lineage.read(folder / LINEAGE_FILE)
        if not lineage.memory:
            raise UserError(
                f"{model} has no memory to teach from. --from takes a class-incremental model; "
                f"see: surg models show {model}"
            )
        for digest in lineage.memory.values():
            recall(digest)
        syllabus = Syllabus(open_bundle(bundle), new, evaluation)
        parent = Parent(
            name=f"trial {lineage.trial} of the sweep '{lineage.sweep}'",
            size=facts["size"],
            known=tuple(syllabus.known),
            new=tuple(syllabus.new),
            backbone=keep(bundle / BACKBONE_FILE),
            head=keep(bundle / HEAD_FILE),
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
