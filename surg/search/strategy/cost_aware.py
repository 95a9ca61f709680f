"""The cost-aware search: many cheap suffixes on each costly prefix.

Keys that reach the same stages form a level, and levels run from the earliest stage to the last.
Trials then form a tree, in which a branch is a prefix: values for the first few levels. A proposal
takes one branch, has Optuna draw new values for the next level, and keeps the later values of the
branch's best trial. So it computes only that level's stages, and differs from that trial in
nothing else.

The branch is the one with the highest expected gain per second. If n children are known, the next
beats them all with a chance of 1 / (n + 1). Its lead is taken to be exponential, with a scale that
is estimated, for each level, from the gaps between the best siblings.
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
from surg.search.space import Parameter, canonical, combinations
from surg.search.strategy.sampling import Observation, Sampler

FIRST_GUESS = 0.05  # of the best score: what a level may gain, until its gaps are seen
GAPS_READ = 3
BRANCHES_WEIGHED = 6  # at each level; the rest lag too far to be chosen
CHILDREN_READ = 32  # the latest of the chosen branch, and a quarter of that of the others
RANDOM_STARTS = 4
TIMINGS_KEPT = 15
SECONDS_PER_TRIAL = 0.05  # beyond its stages


@dataclass(eq=False)
class _Branch:
    own: Values  # of its last level
    prefix: Values  # of that level and all before it
    children: dict[str, "_Branch"] = field(default_factory=dict)
    score: float = -math.inf  # of its best trial
    best: Values = field(default_factory=dict)  # that trial's params
    has_ended: bool = False  # some trial of it has, even without a score
    untried: Iterator[Values] | None = None
    is_spent: bool = False

    def leaders(self, count: int) -> list["_Branch"]:
        scored = (child for child in self.children.values() if child.best)
        return heapq.nlargest(count, scored, key=lambda child: child.score)

    def observations(self, count: int) -> list[Observation]:
        """Scores are relative to the branch's best, so that those of different branches compare."""
        latest = list(islice(reversed(self.children.values()), count))[::-1]
        return [
            Observation(child.own, [child.score - self.score] if child.best else None)
            for child in dict.fromkeys(self.leaders(count // 2) + latest)
            if child.has_ended
        ]


@dataclass
class _Level:
    params: dict[str, Parameter]
    stages: list[str]
    sampler: Sampler
    branches: list[_Branch] = field(default_factory=list)  # those that end just before it

    def leaders(self, *, with_room: bool = False) -> list[_Branch]:
        scored = (each for each in self.branches if each.best and not (with_room and each.is_spent))
        return heapq.nlargest(BRANCHES_WEIGHED, scored, key=lambda branch: branch.score)

    def scale(self, guess: float) -> float:
        """How far a child that beats its siblings is likely to lead them."""
        gaps, compared = [], 0
        for branch in self.leaders():
            if len(top := branch.leaders(GAPS_READ + 1)) > 1:
                # In an exponential tail, the i-th gap is 1 / i of the scale on average.
                gaps += [i * (a.score - b.score) for i, (a, b) in enumerate(pairwise(top), 1)]
                compared += len(branch.children) - 1
        return (guess + compared * fmean(gaps or [0])) / (1 + compared)


def levels_of(definition: Definition) -> list[list[str]]:
    """The searched keys in groups that reach the same stages, the farthest-reaching first."""
    groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for key in definition.space.params:
        groups[tuple(definition.reach[key])].append(key)
    return [groups[stages] for stages in sorted(groups, key=len, reverse=True)]


class PrefixSearch:
    def __init__(self, definition: Definition, seed: int) -> None:
        self._fixed, space = definition.values, definition.space
        self._levels = []
        for keys in levels_of(definition):
            params = {key: space.params[key] for key in keys}
            sampler = Sampler(
                space.sampler, params, derive_seed(seed, keys), random_starts=RANDOM_STARTS
            )
            self._levels.append(_Level(params, definition.reach[keys[0]], sampler))
        self._root, self._baseline = _Branch({}, {}), space.baseline
        self._levels[0].branches.append(self._root)
        self._timings: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=TIMINGS_KEPT))

    def begin(self, params: Values) -> list[_Branch]:
        """Enter a trial in the tree. A running one counts too, so that workers spread out."""
        path, values = [self._root], self._fixed | params
        for depth, level in enumerate(self._levels, 1):
            parent = path[-1]
            own = {k: values.get(k) for k, each in level.params.items() if each.applies(values)}
            if (name := canonical(own)) not in parent.children:
                parent.children[name] = _Branch(own, parent.prefix | own)
                if depth < len(self._levels):
                    self._levels[depth].branches.append(parent.children[name])
            path.append(parent.children[name])
        return path

    def learn(self, observation: Observation, stage_seconds: Mapping[str, float]) -> None:
        path = self.begin(observation.params)
        for branch in path:
            branch.has_ended = True
            if observation.scores and observation.scores[0] > branch.score:
                branch.score, branch.best = observation.scores[0], path[-1].prefix
        for stage, seconds in stage_seconds.items():
            self._timings[stage].append(seconds)

    def draw(self) -> Values | None:
        """None once no branch with a score has an untried child."""
        while choice := self._most_promising():
            depth, branch = choice
            if (own := self._new_child(self._levels[depth], branch)) is not None:
                return self._completed(
                    branch.prefix | own, depth + 1, branch.best or self._baseline
                )
            branch.is_spent = True
        return None

    def _most_promising(self) -> tuple[int, _Branch] | None:
        if not self._root.best:  # nothing is known yet, and another worker is free
            return None if self._root.is_spent else (0, self._root)
        choices = []
        for depth, level in enumerate(self._levels):
            scale = level.scale(FIRST_GUESS * abs(self._root.score) or FIRST_GUESS)
            timings = (self._timings.get(stage) or [0.0] for stage in level.stages)
            seconds = SECONDS_PER_TRIAL + sum(map(median, timings))
            for branch in level.leaders(with_room=True):
                lag = (self._root.score - branch.score) / scale
                log_gain_per_second = math.log(scale / (len(branch.children) + 1) / seconds) - lag
                choices.append((log_gain_per_second, depth, branch))
        return max(choices, key=lambda choice: choice[0])[1:] if choices else None

    def _new_child(self, level: _Level, branch: _Branch) -> Values | None:
        def is_new(own: Values) -> bool:
            return canonical(own) not in branch.children

        # An only child is the best of its branch whatever its values, and so tells nothing.
        others = [each for each in level.leaders() if each is not branch and len(each.children) > 1]
        read = [seen for other in others for seen in other.observations(CHILDREN_READ // 4)]
        level.sampler.read(read + branch.observations(CHILDREN_READ))
        fixed = self._fixed | branch.prefix
        if (own := level.sampler.draw(fixed, is_new)) is not None:
            return own
        branch.untried = branch.untried or combinations(level.params, fixed)
        return next(filter(is_new, branch.untried), None)

    def _completed(self, params: Values, depth: int, model: Values) -> Values:
        """Later levels follow `model`, unless the new values switch other keys of theirs on."""
        for level in self._levels[depth:]:
            kept: Values = {}
            for key, parameter in level.params.items():
                if parameter.applies(self._fixed | params | kept):
                    if key not in model:
                        kept = level.sampler.draw(self._fixed | params, lambda _: True) or {}
                        break
                    kept[key] = model[key]
            params = params | kept
        return params
