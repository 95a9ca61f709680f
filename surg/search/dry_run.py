"""`--dry-run`: estimates which stages a sweep would compute, and their cost. It changes nothing."""

from collections import Counter
from collections.abc import Mapping
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from surg.data.store.dataset import Dataset
from surg.engine.cache import StageCache
from surg.engine.dotted_keys import Values
from surg.engine.entry import CacheEntry
from surg.engine.stage import Plan
from surg.search.cost_estimate import CostEstimator, StageCost
from surg.search.definition import Definition
from surg.search.driver import Budget
from surg.search.record import Record, sweep_names
from surg.search.strategy.affected_stages import stage_signatures
from surg.search.strategy.confirm import ConfirmationRequest
from surg.search.strategy.proposals import Proposer
from surg.search.trial import Trial
from surg.training.device import best_precision

MAX_PLANNED_TRIALS = 200  # the stages of further trials are extrapolated
DEFAULT_TIMING_SECONDS = 240.0  # on a CPU, `foundation` takes a minute to encode its backgrounds

TrialPlans = list[Plan]  # one for each fold


class _StageCounter:
    """Counts the distinct stages of many plans, by node name."""

    def __init__(self, cache: StageCache) -> None:
        self._cache = cache
        self._entries: dict[str, CacheEntry | None] = {}  # by signature
        self.cached = Counter[str]()
        self.to_compute = Counter[str]()

    def add(self, plans: list[TrialPlans]) -> None:
        for plan in chain.from_iterable(plans):
            self._add_plan(plan)

    def _add_plan(self, plan: Plan) -> None:
        signature_of = stage_signatures(plan)
        for node in plan:
            if signature_of[node.name] in self._entries:
                continue
            cached_parents = {
                role: parent
                for role, name in node.parents.items()
                if (parent := self._entries[signature_of[name]])
            }
            entry = None
            if len(cached_parents) == len(node.parents):
                entry = self._cache.find(node.key(cached_parents))
            self._entries[signature_of[node.name]] = entry
            counter = self.cached if entry else self.to_compute
            counter[node.name] += 1

    def seconds(self, costs: Mapping[str, StageCost]) -> float:
        """Return the time of the stages to compute, without those whose cost is unknown."""
        return sum(self.to_compute[stage] * cost.seconds for stage, cost in costs.items())

    def add_and_extrapolate(self, plans: list[TrialPlans], trial_count: int) -> None:
        """Add the plans, and assume that further trials add stages as their second half did."""
        half = len(plans) // 2
        self.add(plans[:half])
        halfway = self.to_compute.copy()
        self.add(plans[half:])
        unplanned = trial_count - len(plans)
        for stage, added in (self.to_compute - halfway).items():
            self.to_compute[stage] += round(added * unplanned / (len(plans) / 2))


def estimate_sweep(name: str, definition: Definition, budget: Budget) -> dict[str, Any]:
    """Return what `surg sweep --dry-run --json` prints.

    Times are those of one worker on a machine like this one. `budget.seconds` limits how long
    stages are timed. Without a trial limit, it also decides how many trials there would be.
    """
    record = Record(name) if name in sweep_names() else None
    if record:
        record.check_continues(definition)
    earlier = record.trials() if record else []
    used = sum(trial.uses_budget for trial in earlier)
    remaining = max(budget.trials - used, 0) if budget.trials else MAX_PLANNED_TRIALS
    trials = _likely_trials(definition, earlier, min(remaining, MAX_PLANNED_TRIALS))
    # With fewer than the limit, either the budget or the space has run out.
    trial_count = remaining if len(trials) == MAX_PLANNED_TRIALS else len(trials)
    reruns = _likely_reruns(definition, record, trials, budget.confirm) if budget.confirm else []

    cache = StageCache()
    dataset = definition.dataset()
    with TemporaryDirectory() as scratch:
        estimator = CostEstimator(cache, Path(scratch), budget.seconds or DEFAULT_TIMING_SECONDS)
        precision = record.note("precision") if record else None
        precision = precision or best_precision(estimator.runner.workspace.device)
        trial_plans = [_plan_folds(definition, params, dataset, precision) for params in trials]
        rerun_plans = [_plan_folds(definition, params, dataset, precision) for params in reruns]
        stage_names: list[str] = []
        for plan, *_other_folds in trial_plans + rerun_plans:
            if new_names := [node.name for node in plan if node.name not in stage_names]:
                estimator.measure(plan)
                stage_names += new_names

    space = definition.space
    costs = estimator.costs
    time_limit = None  # set if the time would run out before the trials do
    if budget.trials is None and budget.seconds:
        affordable = _count_affordable_trials(trial_plans, budget.seconds, costs, cache)
        if affordable is not None:
            time_limit, trial_count = budget.seconds, affordable
            trial_plans = trial_plans[: max(affordable, 1)]
    counter = _StageCounter(cache)
    counter.add_and_extrapolate(trial_plans, max(trial_count, len(trial_plans)))
    counter.add(rerun_plans)

    stages = []
    for stage in stage_names:
        cost = costs.get(stage)
        stages.append(
            {
                "stage": stage,
                "cached": counter.cached[stage],
                "to_compute": counter.to_compute[stage],
                "seconds_each": cost and cost.seconds,
                "bytes_each": cost and cost.bytes,
                "known_by": cost and cost.known_by,
            }
        )
    return {
        "name": name,
        "trials": trial_count,
        "time_limit": time_limit,
        "reruns": len(reruns),
        "stages": stages,
        "seconds": counter.seconds(costs),
        "bytes": sum(counter.to_compute[stage] * cost.bytes for stage, cost in costs.items()),
        "unknown": [stage for stage in counter.to_compute if stage not in costs],
        "is_upper_bound": bool(space.cost_aware or space.pruning or space.folds),
    }


def _plan_folds(
    definition: Definition, params: Values, dataset: Dataset, precision: str
) -> TrialPlans:
    return [definition.plan(fold, dataset, precision) for fold in definition.fold_params(params)]


def _count_affordable_trials(
    plans: list[TrialPlans], seconds: float, costs: Mapping[str, StageCost], cache: StageCache
) -> int | None:
    """Return how many trials one worker finishes in this time, or None if the space ends first."""
    counter = _StageCounter(cache)
    elapsed = []  # after each trial
    for plan in plans:
        counter.add([plan])
        elapsed.append(counter.seconds(costs))
        if elapsed[-1] > seconds:
            return len(elapsed) - 1
    if len(plans) < MAX_PLANNED_TRIALS:
        return None
    half = len(plans) // 2
    seconds_each = (elapsed[-1] - elapsed[-1 - half]) / half
    further = int((seconds - elapsed[-1]) / seconds_each) if seconds_each else 0
    return len(plans) + further


def _likely_trials(definition: Definition, earlier: list[Trial], count: int) -> list[Values]:
    """Return the params of the next trials. With no scores to guide a sampler, they are random."""
    sampler = "grid" if definition.space.sampler == "grid" else "random"
    space = definition.space.model_copy(update={"sampler": sampler, "cost_aware": False})
    proposer = Proposer(definition.model_copy(update={"space": space}), earlier)
    interrupted = [trial.params for trial in earlier if not trial.is_finished][:count]
    proposals = iter(proposer.propose, None)
    return interrupted + list(islice(proposals, count - len(interrupted)))


def _likely_reruns(
    definition: Definition,
    record: Record | None,
    new_trials: list[Values],
    confirm: ConfirmationRequest,
) -> list[Values]:
    """Return the params of the reruns still to do, assuming that the last new trials score best."""
    ranked = record.ranked() if record else []
    best_first = new_trials[::-1] + [trial.params for trial in ranked]
    confirmed = [definition.space.baseline, *best_first[: confirm.top]]
    needed = [params | fresh for fresh in confirm.fresh for params in confirmed]
    needed_by_id = {definition.configuration_id(params): params for params in needed}
    for rerun in record.reruns() if record else []:
        if rerun.is_finished:
            needed_by_id.pop(definition.configuration_id(rerun.params), None)
    return list(needed_by_id.values())
