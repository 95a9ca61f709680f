"""`--dry-run`: what a sweep would compute, and what that would take. It changes nothing."""

from collections import Counter
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from surg.engine.cache import StageCache
from surg.engine.dotted_keys import Values
from surg.engine.entry import CacheEntry
from surg.engine.stage import Plan
from surg.search.cost_estimate import CostEstimator
from surg.search.definition import Definition
from surg.search.driver import Budget
from surg.search.record import Record, sweep_names
from surg.search.strategy.confirm import Confirm
from surg.search.strategy.proposals import Proposer
from surg.search.strategy.reach import signatures
from surg.search.trial import Trial
from surg.training.device import best_precision

MOST_TRIALS_PLANNED = 200  # later ones are taken to add stages as the last half of these did
REHEARSAL_SECONDS = 60.0


class _Tally:
    """The distinct stages of many plans, counted by name."""

    def __init__(self, cache: StageCache) -> None:
        self._cache = cache
        self._entries: dict[str, CacheEntry | None] = {}  # by signature
        self.cached, self.missing = Counter[str](), Counter[str]()

    def add(self, plan: Plan) -> None:
        signed = signatures(plan)
        for node in plan:
            if signed[node.name] not in self._entries:
                parents = {role: self._entries[signed[n]] for role, n in node.parents.items()}
                found = {role: entry for role, entry in parents.items() if entry}
                entry = self._cache.find(node.key(found)) if found == parents else None
                self._entries[signed[node.name]] = entry
                (self.cached if entry else self.missing)[node.name] += 1


def estimate_sweep(name: str, definition: Definition, budget: Budget) -> dict[str, Any]:
    """Times are one worker's, on a machine like this one. `budget.seconds` bounds the rehearsal."""
    record = Record(name) if name in sweep_names() else None
    if record:
        record.check_continues(definition)
    earlier = record.trials() if record else []
    wanted = max((budget.trials or MOST_TRIALS_PLANNED) - sum(t.uses_budget for t in earlier), 0)
    coming = _likely_trials(definition, earlier, min(wanted, MOST_TRIALS_PLANNED))
    count = wanted if len(coming) == MOST_TRIALS_PLANNED else len(coming)
    reruns = _likely_reruns(definition, record, coming, budget.confirm) if budget.confirm else []
    cache, dataset = StageCache(), definition.dataset()
    with TemporaryDirectory() as scratch:
        rehearsal = CostEstimator(cache, Path(scratch), budget.seconds or REHEARSAL_SECONDS)
        available = record and record.note("precision")
        available = available or best_precision(rehearsal.runner.workspace.device)
        plans = [definition.plan(params, dataset, available) for params in [*coming, *reruns]]
        tally, halfway = _Tally(cache), Counter[str]()
        for at, plan in enumerate(plans, 1):
            tally.add(plan)
            if at == MOST_TRIALS_PLANNED // 2:
                halfway = tally.missing.copy()
            if at == len(coming) < count:
                for stage, added in (tally.missing - halfway).items():
                    tally.missing[stage] += round(added * (count - at) / (at / 2))
        names: dict[str, None] = {}
        for plan in plans:
            if new := dict.fromkeys(node.name for node in plan if node.name not in names):
                rehearsal.measure(plan)
                names |= new
    stages = [
        {
            "stage": stage,
            "cached": tally.cached[stage],
            "to_compute": tally.missing[stage],
            "seconds_each": (cost := rehearsal.costs.get(stage)) and cost.seconds,
            "bytes_each": cost and cost.bytes,
            "known_by": cost and cost.known_by,
        }
        for stage in names
    ]
    costs = [(tally.missing[stage], cost) for stage, cost in rehearsal.costs.items()]
    return {
        "name": name,
        "trials": count,
        "reruns": len(reruns),
        "stages": stages,
        "seconds": sum(times * cost.seconds for times, cost in costs),
        "bytes": sum(times * cost.bytes for times, cost in costs),
        "unknown": [stage for stage in tally.missing if stage not in rehearsal.costs],
        "is_upper_bound": definition.space.cost_aware or definition.space.pruning is not None,
    }


def _likely_reruns(
    definition: Definition, record: Record | None, coming: list[Values], confirm: Confirm
) -> list[Values]:
    """Any of the coming trials may lead."""
    ranked, reruns = (record.ranked(), record.reruns()) if record else ([], [])
    leaders = coming[::-1] + [trial.params for trial in ranked]
    chosen = [definition.space.baseline, *leaders[: confirm.top]]
    asked = {definition.identity(p | fresh): p | fresh for fresh in confirm.fresh for p in chosen}
    done = {definition.identity(rerun.params) for rerun in reruns if rerun.is_over}
    return [params for identity, params in asked.items() if identity not in done]


def _likely_trials(definition: Definition, earlier: list[Trial], count: int) -> list[Values]:
    """Without scores to guide it, any sampler is a random one."""
    sampler = "grid" if definition.space.sampler == "grid" else "random"
    space = definition.space.model_copy(update={"sampler": sampler, "cost_aware": False})
    proposer = Proposer(definition.model_copy(update={"space": space}), earlier)
    interrupted = [trial.params for trial in earlier if not trial.is_over][:count]
    return interrupted + list(islice(iter(proposer.propose, None), count - len(interrupted)))
