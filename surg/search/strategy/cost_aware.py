"""The cost-aware search, which tries many values of late, cheap stages on each costly early one.

Keys that affect the same stages form a level, and levels run from the earliest stage to the last.
Trials then form a tree, in which a branch stands for a prefix: values for the first few levels. A
proposal takes one branch, has Optuna draw new values for the next level, and copies the later
values from the branch's best trial. So it differs from that trial in one level, and reuses all the
stages before it.

The chosen branch has the highest expected gain per second. If it has n children, the next one
beats them all with a probability of 1 / (n + 1). That child's lead is assumed to be exponentially
distributed. Its scale is estimated, for each level, from the gaps between the best siblings.

Those estimates need evidence, so first each searched key is changed once in the best trial.
"""

import heapq
import math
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice, pairwise
from statistics import fmean, median

from surg.digests import derive_seed
from surg.engine.dotted_keys import Values
from surg.search.definition import Definition
from surg.search.space import Parameters, canonical_json, combinations
from surg.search.strategy.sampling import Observation, SpaceSampler
from surg.search.strategy.untried import UntriedValues

PRIOR_GAIN = 0.05  # a level's scale until its gaps are seen, as a share of the best score
MAX_GAPS = 3  # between a branch's best children
MAX_BRANCHES = 6  # considered at each level; the rest lag too far to be chosen
# A level's sampler sees this many of the latest children, and half as many of the best.
CHILDREN_OF_CHOSEN_BRANCH = 32
CHILDREN_OF_OTHER_BRANCHES = 8
STARTUP_TRIALS = 4
MAX_TIMINGS = 15  # the latest ones, for each stage
SECONDS_PER_TRIAL = 0.05  # the overhead, beyond its stages
# If trials are counted and time is not, a cheap trial still uses up the budget. So it is charged at
# least this share of the costliest level's time.
MIN_SHARE_OF_COUNTED_TRIAL = 0.25


@dataclass(frozen=True)
class BudgetLeft:
    trials: float = math.inf
    seconds: float = math.inf  # of workers' time, for one trial


@dataclass(eq=False)
class _Branch:
    """A node of the tree: all trials that share one prefix."""

    level_params: Values  # of its last level
    prefix: Values  # of that level and all before it
    children: dict[str, "_Branch"] = field(default_factory=dict)  # by their `level_params`
    best_score: float = -math.inf
    best_params: Values = field(default_factory=dict)  # empty until a trial has a score
    has_finished_trial: bool = False  # even a failed or pruned one
    untried_grid: Iterator[Values] | None = None  # for when the sampler finds no new child
    is_exhausted: bool = False

    def best_children(self, count: int) -> list["_Branch"]:
        scored = (child for child in self.children.values() if child.best_params)
        return heapq.nlargest(count, scored, key=lambda child: child.best_score)

    def observations(self, count: int) -> list[Observation]:
        """Return the results of the latest `count` children, and of the best `count // 2`.

        Scores are relative to this branch's best, so that different branches can be compared.
        """
        latest = list(islice(reversed(self.children.values()), count))[::-1]
        observations = []
        for child in dict.fromkeys(self.best_children(count // 2) + latest):
            if child.has_finished_trial:
                scores = [child.best_score - self.best_score] if child.best_params else None
                observations.append(Observation(child.level_params, scores))
        return observations


@dataclass
class _Level:
    params: Parameters
    stages: list[str]  # that these keys affect
    sampler: SpaceSampler
    parents: list[_Branch] = field(default_factory=list)  # branches that end just before this level

    def best_parents(self, *, include_exhausted: bool = True) -> list[_Branch]:
        candidates = (
            branch
            for branch in self.parents
            if branch.best_params and (include_exhausted or not branch.is_exhausted)
        )
        return heapq.nlargest(MAX_BRANCHES, candidates, key=lambda branch: branch.best_score)

    def gain_scale(self, prior: float) -> float:
        """Return the expected lead of a new child that beats all its siblings."""
        estimates = []
        comparison_count = 0
        for branch in self.best_parents():
            scores = [child.best_score for child in branch.best_children(MAX_GAPS + 1)]
            if len(scores) < 2:
                continue
            # In an exponential tail, the gap after rank r is 1 / r of the scale on average.
            for rank, (higher, lower) in enumerate(pairwise(scores), start=1):
                estimates.append(rank * (higher - lower))
            comparison_count += len(branch.children) - 1
        # The prior has the weight of one comparison.
        return (prior + comparison_count * fmean(estimates or [0])) / (1 + comparison_count)


def group_into_levels(definition: Definition) -> list[list[str]]:
    """Group the searched keys by the stages that they affect. Those with most stages come first."""
    keys_by_stages: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for key in definition.space.params:
        keys_by_stages[tuple(definition.reach[key])].append(key)
    return [keys_by_stages[stages] for stages in sorted(keys_by_stages, key=len, reverse=True)]


class CostAwareSearch:
    def __init__(self, definition: Definition, seed: int) -> None:
        space = definition.space
        self._fixed = definition.values
        self._baseline = space.baseline
        self._levels = []
        for keys in group_into_levels(definition):
            params = {key: space.params[key] for key in keys}
            sampler = SpaceSampler(
                space.sampler, params, derive_seed(seed, keys), startup_trials=STARTUP_TRIALS
            )
            self._levels.append(_Level(params, definition.reach[keys[0]], sampler))
        self._untried = UntriedValues(space.params, self._fixed, seed)
        self._root = _Branch(level_params={}, prefix={})
        self._levels[0].parents.append(self._root)
        self._timings: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=MAX_TIMINGS))

    def add(self, params: Values) -> list[_Branch]:
        """Add a trial to the tree if it is new, and return its path from the root.

        Running trials are added too, so that parallel workers get different branches.
        """
        self._untried.add(params)
        values = self._fixed | params
        path = [self._root]
        for next_depth, level in enumerate(self._levels, start=1):
            parent = path[-1]
            level_params = {
                key: values.get(key)
                for key, parameter in level.params.items()
                if parameter.is_active(values)
            }
            child_id = canonical_json(level_params)
            if child_id not in parent.children:
                child = _Branch(level_params, parent.prefix | level_params)
                parent.children[child_id] = child
                if next_depth < len(self._levels):
                    self._levels[next_depth].parents.append(child)
            path.append(parent.children[child_id])
        return path

    def tell(self, observation: Observation, stage_seconds: Mapping[str, float]) -> None:
        """Record a finished trial's score, and how long its stages took."""
        path = self.add(observation.params)
        for branch in path:
            branch.has_finished_trial = True
            if observation.scores and observation.scores[0] > branch.best_score:
                branch.best_score = observation.scores[0]
                branch.best_params = path[-1].prefix
        for stage, seconds in stage_seconds.items():
            self._timings[stage].append(seconds)

    def has_time(self, left: BudgetLeft) -> bool:
        """Return whether the cheapest kind of trial would finish."""
        return min(map(self._expected_seconds, self._levels)) <= left.seconds

    def ask(self, left: BudgetLeft) -> Values | None:
        """Return the next trial's params, or None if no untried child of a scored branch fits."""
        if params := self._try_untried_values(left):
            return params
        while choice := self._most_promising_branch(left):
            depth, branch = choice
            level_params = self._sample_child(self._levels[depth], branch)
            if level_params is not None:
                prefix = branch.prefix | level_params
                template = branch.best_params or self._baseline
                return self._fill_later_levels(prefix, self._levels[depth + 1 :], template)
            branch.is_exhausted = True
        return None

    def _try_untried_values(self, left: BudgetLeft) -> Values | None:
        """Return the best trial's params with an untried value, or several if trials are few."""
        level_of = {key: level for level in self._levels for key in level.params}
        untried = [
            (key, change)
            for key, change in self._untried.changes()
            if self._expected_seconds(level_of[key]) <= left.seconds
        ]
        if not untried:
            return None
        count = math.ceil(len(untried) / max(left.trials, 1)) or 1
        template = self._root.best_params or self._baseline
        first_of_each_key = dict(reversed(untried))
        for key in list(dict(untried))[:count]:
            template = template | first_of_each_key[key]
        return self._fill_later_levels({}, self._levels, template)

    def _most_promising_branch(self, left: BudgetLeft) -> tuple[int, _Branch] | None:
        """Return the depth and the branch with the highest expected gain per second."""
        if not self._root.best_params:  # no score is known yet, but another worker is free
            return None if self._root.is_exhausted else (0, self._root)
        best_score = self._root.best_score
        prior = PRIOR_GAIN * abs(best_score) or PRIOR_GAIN
        log_gain_per_second: dict[tuple[int, _Branch], float] = {}
        min_seconds = 0.0
        if math.isinf(left.seconds):
            min_seconds = MIN_SHARE_OF_COUNTED_TRIAL * self._expected_seconds(self._levels[0])
        for depth, level in enumerate(self._levels):
            scale = level.gain_scale(prior)
            seconds = max(self._expected_seconds(level), min_seconds)
            if seconds > left.seconds:
                continue
            for branch in level.best_parents(include_exhausted=False):
                gain_within_branch = scale / (len(branch.children) + 1)
                # A lead closes the gap to the best trial with a probability of exp(-lag).
                lag = (best_score - branch.best_score) / scale
                log_gain_per_second[depth, branch] = math.log(gain_within_branch / seconds) - lag
        return max(log_gain_per_second, key=log_gain_per_second.__getitem__, default=None)

    def _expected_seconds(self, level: _Level) -> float:
        """Return how long a trial takes that changes this level."""
        timings = (self._timings.get(stage) or [0.0] for stage in level.stages)
        return SECONDS_PER_TRIAL + sum(map(median, timings))

    def _sample_child(self, level: _Level, branch: _Branch) -> Values | None:
        """Return values for a level that this branch has not tried, or None if there are none."""

        def is_new(level_params: Values) -> bool:
            return canonical_json(level_params) not in branch.children

        observations = []
        for other in level.best_parents():
            # An only child is the best of its branch whatever its values, so it says nothing.
            if other is not branch and len(other.children) > 1:
                observations += other.observations(CHILDREN_OF_OTHER_BRANCHES)
        observations += branch.observations(CHILDREN_OF_CHOSEN_BRANCH)
        level.sampler.reset(observations)

        fixed = self._fixed | branch.prefix
        sample = level.sampler.ask(fixed, is_new)
        if sample is not None:
            return sample
        branch.untried_grid = branch.untried_grid or combinations(level.params, fixed)
        return next(filter(is_new, branch.untried_grid), None)

    def _fill_later_levels(self, prefix: Values, levels: list[_Level], template: Values) -> Values:
        """Return the prefix with values for these levels, copied from `template`.

        A key is sampled instead if it has become active, and `template` lacks it.
        """
        params = prefix
        for level in levels:
            fixed = self._fixed | params
            level_params: Values = {}
            for key, parameter in level.params.items():
                if not parameter.is_active(fixed | level_params):
                    continue
                level_params[key] = template[key] if key in template else self._untried.sample(key)
            params = params | level_params
        return params
