"""Decides whether a new model may take an alias from the model that has it."""

from surg.registry.lineage import Lineage

COMMON_METRIC = "native/val/miou"  # every model has it


def reason_to_refuse(candidate: Lineage, current: Lineage | None) -> str | None:
    """Return a clause that says why the candidate may not replace the current model, or None.

    The candidate must be no worse by its own objective, and no worse by the current model's.
    """
    if current is None:
        return "they cannot be compared, since that version has no readable record of its scores"
    if candidate.validation_digest != current.validation_digest:
        return (
            "they cannot be compared, since their validation frames differ "
            f"('{candidate.data}' and '{current.data}')"
        )

    same_scoring = candidate.scoring_digest == current.scoring_digest
    criteria = []
    for lineage in (candidate, current):
        objective = lineage.objective
        metric = objective if same_scoring else f"native/{objective}"
        if metric not in candidate.metrics or metric not in current.metrics:
            return f"they cannot be compared, since {objective} is not measured alike in both"
        criteria.append((metric, lineage.higher_is_better))
        if not lineage.objective_scores_model:  # a far worse model can tie on such an objective
            criteria.append((COMMON_METRIC, True))

    for metric, higher_is_better in criteria:
        new_score = candidate.metrics[metric]
        old_score = current.metrics[metric]
        is_worse = new_score < old_score if higher_is_better else new_score > old_score
        if is_worse:
            return f"it is worse, with {metric} {new_score:.3f} against {old_score:.3f}"
    return None
