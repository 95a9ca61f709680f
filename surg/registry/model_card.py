"""The model card, in Markdown."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from surg.inference.bundle import NOTICE
from surg.registry.lineage import Lineage

CARD_FILE = "MODEL_CARD.md"
SCORE_COLUMNS = {
    "validation": "val/",
    "test": "test/",
    "validation, native": "native/val/",
    "test, native": "native/test/",
}


def score_rows(metrics: Mapping[str, float]) -> list[list[object]]:
    """A row for each metric of the finished model, with a cell for each of SCORE_COLUMNS."""
    names = dict.fromkeys(
        name.removeprefix(prefix)
        for prefix in SCORE_COLUMNS.values()
        for name in metrics
        if name.startswith(prefix) and "/share/" not in name
    )
    return [
        [name, *(metrics.get(prefix + name, "-") for prefix in SCORE_COLUMNS.values())]
        for name in sorted(names, key=lambda name: "/" in name)
    ]


def model_card(lineage: Lineage, facts: Mapping[str, Any], class_ids: Sequence[int]) -> str:
    classes = [
        (class_id, facts["classes"][class_id], "#" + bytes(facts["colours"][class_id]).hex())
        for class_id in sorted({0, *class_ids})
    ]
    origin = {
        "pipeline": lineage.pipeline,
        "sweep": lineage.sweep,
        "trial": lineage.trial,
        "MLflow run": lineage.trial_run_id or "-",
        "objective": lineage.objective,
        **{key: str(value) for key, value in lineage.params.items()},
        "data": lineage.data,
        "data digest": lineage.data_digest,
        "validation digest": lineage.validation_digest,
        "surg": lineage.surg_version,
    }
    height, width = facts["size"]
    tested = any(name.startswith("test/") for name in lineage.metrics)
    parts = [
        f"# {_text(lineage.sweep)}, trial {lineage.trial}",
        f"This model segments surgical instruments. **{NOTICE}**",
        *map(_text, lineage.remarks),
        "## Use",
        "It takes RGB frames (batch × height × width × 3, uint8) of any size, and gives a class id "
        f"for each pixel. It works at {width}×{height} pixels inside.",
        _table(["id", "class", "colour"], classes),
        "## Scores",
        "In percent; native scores are at annotation resolution. The validation split chose this "
        "model, so its figures flatter it." + ("" if tested else " The dataset has no test split."),
        _table(["metric", *SCORE_COLUMNS], score_rows(lineage.metrics)),
        "## Lineage",
        _table(["what", "value"], origin.items()),
        "The files `recipe.yaml` and `lineage.json` hold every setting, and each stage's key.",
    ]
    return "\n\n".join(parts) + "\n"


def _text(value: object) -> str:
    """Names are the user's, and must not become markup."""
    if isinstance(value, float):
        return f"{value:.2f}"
    return re.sub(r"[\\`*\[\]<>|&~]|\b_|_\b", r"\\\g<0>", " ".join(str(value).split()))


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(_text, line))} |" for line in lines)
