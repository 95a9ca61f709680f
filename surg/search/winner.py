"""From a sweep's record to a candidate for promotion."""

from surg.data.store import dataset_by_id
from surg.errors import UserError
from surg.pipeline.config import build_recipe
from surg.pipeline.runner import Runner
from surg.progress import Report
from surg.search.mirror import catch_up
from surg.search.record import Record
from surg.tracking.promotion import Candidate


def best_candidate(record: Record, report: Report) -> Candidate:
    """Stages that have left the cache are computed again."""
    if (trial := record.best()) is None or trial.value is None:
        raise UserError(f"The sweep '{record.name}' has no complete trial to promote.")
    catch_up(record)
    definition = record.definition
    recipe = build_recipe(definition.pipeline, definition.trial_values(trial.params))
    dataset = dataset_by_id(definition.dataset_id)
    precision = recipe.resolve_precision(record.note("precision"))
    walk = Runner(report=report).run(recipe.full_plan(dataset, precision, diagnose=True))
    return Candidate(
        sweep=record.name,
        trial=trial.number,
        trial_run_id=record.note(f"mlflow/{trial.number}"),
        recipe=recipe,
        dataset=dataset,
        entries=walk.entries,
        metric=definition.space.objective.metric,
        value=trial.value,
    )
