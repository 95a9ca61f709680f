"""Writes the model card, in Markdown."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from surg.inference.bundle import NOTICE
from surg.registry.lineage import Lineage

CARD_FILE = "MODEL_CARD.md"
MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&~]|\b_|_\b")
# A column's title → the prefix of its metrics.
SCORE_COLUMNS = {
    "validation": "val/",
    "test": "test/",
    "validation, native": "native/val/",
    "test, native": "native/test/",
}


def score_rows(metrics: Mapping[str, float]) -> list[list[object]]:
    """Return a row for each metric: its name, and a cell for each of SCORE_COLUMNS."""
    prefixes = SCORE_COLUMNS.values()
    names = dict.fromkeys(
        name.removeprefix(prefix)
        for prefix in prefixes
        for name in metrics
        if name.startswith(prefix) and "/share/" not in name
    )
    means_first = sorted(names, key=lambda name: "/" in name)
    return [
        [name, *(metrics.get(prefix + name, "-") for prefix in prefixes)] for name in means_first
    ]


def forms_table(forms: Sequence[Mapping[str, Any]]) -> tuple[list[str], list[list[object]]]:
    """Return the header and the rows that compare an ensemble with its single model."""
    metric, device = forms[0]["metric"], forms[0]["device"].upper()
    header = ["model", f"out-of-fold {metric}", f"test {metric}", f"ms per frame ({device})"]
    rows: list[list[object]] = []
    for form in forms:
        name = f"ensemble of {form['models']}" if form["models"] > 1 else "single (--single)"
        test = "-" if form["test"] is None else form["test"]
        rows.append([name, form["validation"], test, round(form["latency_ms"])])
    rows[0][0] = f"{rows[0][0]}, promoted"
    return header, rows


def describe_members(members: Sequence[int]) -> str:
    trials = [str(trial) for trial in dict.fromkeys(members)]
    noun = "trials" if len(trials) > 1 else "trial"
    return f"It averages {len(members)} models: the folds of {noun} {', '.join(trials)}."


def model_card(lineage: Lineage, metadata: Mapping[str, Any], class_ids: Sequence[int]) -> str:
    """Return the card of a model, given its bundle's metadata and the classes that it predicts."""
    classes = []
    for class_id in sorted({0, *class_ids}):
        colour = "#" + bytes(metadata["colours"][class_id]).hex()
        classes.append((class_id, metadata["classes"][class_id], colour))
    origin = {
        "pipeline": lineage.pipeline,
        **({"sweep": lineage.sweep, "trial": lineage.trial} if lineage.sweep else {}),
        "MLflow run": lineage.trial_run_id or "-",
        "objective": lineage.objective,
        **{key: str(value) for key, value in lineage.params.items()},
        "data": lineage.data,
        "data digest": lineage.data_digest,
        "validation digest": lineage.validation_digest,
        "surg": lineage.surg_version,
    }
    height, width = metadata["size"]
    score_notes = (
        "Scores are in percent, and native ones are at annotation resolution. This model was "
        "selected on the validation split, so its validation scores are optimistic."
    )
    if not any(name.startswith("test/") for name in lineage.metrics):
        score_notes += " The dataset has no test split."
    title = f"{lineage.pipeline} on {lineage.data}"
    if lineage.sweep:
        title = f"{lineage.sweep}, trial {lineage.trial}"
    blocks = [
        f"# {_plain_text(title)}",
        f"This model segments surgical frames into the classes below. **{NOTICE}**",
        *map(_plain_text, lineage.remarks),
        "## Use",
        "It takes RGB frames (batch × height × width × 3, uint8) of any size, and gives a class id "
        f"for each pixel. The network runs at {width}×{height} pixels.",
        _table(["id", "class", "colour"], classes),
        *_postprocessing_notes(metadata),
        "## Scores",
        score_notes,
        _table(["metric", *SCORE_COLUMNS], score_rows(lineage.metrics)),
        *_forms_section(lineage),
        "## Lineage",
        _table(["what", "value"], origin.items()),
        "The files `recipe.yaml` and `lineage.json` hold every setting, and each stage's key.",
    ]
    return "\n\n".join(blocks) + "\n"


def _forms_section(lineage: Lineage) -> list[str]:
    if not lineage.forms:
        return []
    return [
        "## Ensemble and single model",
        *([describe_members(lineage.members)] if lineage.members else []),
        "Validation is out of fold: each train and validation frame is predicted only by the "
        "models that were not trained on its video. So it cannot show the gain from averaging "
        "a trial's folds.",
        _table(*forms_table([form.model_dump() for form in lineage.forms])),
    ]


def _postprocessing_notes(metadata: Mapping[str, Any]) -> list[str]:
    """Return a paragraph on the model's post-processing, if it has any."""
    settings = metadata.get("postprocess", {})
    steps = []
    for channel, threshold in enumerate(settings.get("thresholds", ()), 1):
        if threshold:
            name = _plain_text(metadata["classes"][metadata["channels"][channel]])
            steps.append(f"{name} needs a confidence of {threshold:g}")
    if settings.get("vote"):
        steps.append("each connected component gets one class")
    if min_area := settings.get("min_area"):
        steps.append(f"components under {100 * min_area:g}% of the frame are dropped")
    return [f"Its output is post-processed: {'; '.join(steps)}."] if steps else []


def _plain_text(value: object) -> str:
    """Format a value as plain text, escaping any Markdown in names that the user chose."""
    if isinstance(value, float):
        return f"{value:.2f}"
    one_line = " ".join(str(value).split())
    return MARKDOWN_SYNTAX.sub(r"\\\g<0>", one_line)


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(_plain_text, line))} |" for line in lines)
