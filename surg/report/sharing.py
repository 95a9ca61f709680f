"""The tree of stages that trials shared, and the time that sharing saved."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from surg.report.contents import TrialRow

BRANCHES_SHOWN = 6


@dataclass(frozen=True)
class Branch:
    """Stages in a row that the same trials used. With `variants`, as many such rows in one."""

    stages: list[str]
    trials: int
    seconds: float  # to compute each of them once
    has_winner: bool
    variants: int = 1
    params: dict[str, Any] = field(default_factory=dict)  # what sets it apart from its siblings
    branches: list["Branch"] = field(default_factory=list)


@dataclass(frozen=True)
class Sharing:
    branches: list[Branch]
    alone: float  # seconds, had every trial computed all its stages
    shared: float  # with each stage computed once
    untimed: int  # stages whose time is not known


def stage_sharing(
    rows: Sequence[TrialRow], seconds: Mapping[str, float], winner: int | None
) -> Sharing:
    paths = {row.number: list(row.stages.items()) for row in rows if row.stages}
    params = {row.number: row.params for row in rows}

    def common(numbers: list[int]) -> dict[str, Any]:
        return {
            key: value
            for key, value in params[numbers[0]].items()
            if all(params[number].get(key, ...) == value for number in numbers)
        }

    def folded(numbers: list[int], start: int, stop: int | None, variants: int = 1) -> Branch:
        stages = dict.fromkeys(stage for number in numbers for stage in paths[number][start:stop])
        names = list(dict.fromkeys(name for name, _ in stages))
        spent = sum(seconds.get(key, 0) for _, key in stages)
        return Branch(names, len(numbers), spent, winner in numbers, variants)

    def split(numbers: list[int], depth: int) -> list[list[int]]:
        groups = defaultdict(list)
        for number in numbers:
            if depth < len(paths[number]):
                groups[paths[number][depth]].append(number)
        return sorted(groups.values(), key=lambda group: (winner not in group, -len(group)))

    def grow(numbers: list[int], depth: int) -> list[Branch]:
        groups, branches = split(numbers, depth), []
        settled = common(numbers) if groups else {}
        shown = [group for group in groups if len(group) > 1][:BRANCHES_SHOWN]
        for group in shown:
            stop = depth + 1
            while split(group, stop) == [group]:
                stop += 1
            branches.append(branch := folded(group, depth, stop))
            branch.params.update(item for item in common(group).items() if item[0] not in settled)
            branch.branches.extend(grow(group, stop))
        if rest := [group for group in groups if group not in shown]:
            branches.append(folded([n for group in rest for n in group], depth, None, len(rest)))
        return branches

    used = [key for path in paths.values() for _, key in path]
    return Sharing(
        branches=grow(list(paths), 0),
        alone=sum(seconds.get(key, 0) for key in used),
        shared=sum(seconds.get(key, 0) for key in set(used)),
        untimed=len(set(used) - seconds.keys()),
    )
