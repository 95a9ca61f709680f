"""Whether a candidate may take an alias from the model that holds it."""

from surg.registry.lineage import Lineage

COMMON_METRIC = "native/val/miou"  # every model has it


def reason_to_refuse(candidate: Lineage, holder: Lineage | None) -> str | None:
    """Why not, as a clause. It must be no worse by its own objective, nor by the holder's."""
    if holder is None:
        return "they cannot be compared, since that version has no readable record of its scores"
    if candidate.validation_digest != holder.validation_digest:
        return (
            "they cannot be compared, since their validation frames differ "
            f"('{candidate.data}' and '{holder.data}')"
        )
    alike = candidate.scoring_digest == holder.scoring_digest
    criteria = []
    for judge in (candidate, holder):
        metric = judge.objective if alike else f"native/{judge.objective}"
        if metric not in candidate.metrics or metric not in holder.metrics:
            return f"they cannot be compared, since {judge.objective} is not measured alike in both"
        criteria.append((metric, judge.higher_is_better))
        if not judge.objective_scores_model:  # a far worse model can tie on such an objective
            criteria.append((COMMON_METRIC, True))
    for metric, higher_is_better in criteria:
        ours, theirs = candidate.metrics[metric], holder.metrics[metric]
        if ours < theirs if higher_is_better else ours > theirs:
            return f"it is worse, with {metric} {ours:.3f} against {theirs:.3f}"
    return None
