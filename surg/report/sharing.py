"""Builds the tree of stages that trials shared, and adds up the time that sharing saved."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from surg.report.contents import TrialRow

MAX_BRANCHES_SHOWN = 6  # under one parent; the others are merged into one


@dataclass(frozen=True, kw_only=True)
class StageBranch:
    """Consecutive stages that the same trials used, or several such chains merged into one."""

    stages: list[str]
    trial_count: int
    seconds: float  # to compute each of the stages once
    has_winner: bool
    variant_count: int = 1  # how many chains were merged
    params: dict[str, Any] = field(default_factory=dict)  # what sets it apart from its siblings
    children: list["StageBranch"] = field(default_factory=list)


@dataclass(frozen=True)
class StageSharing:
    branches: list[StageBranch]  # the tree's roots
    unshared_seconds: float  # if every trial had computed all its stages
    shared_seconds: float  # with each stage computed once
    untimed_count: int  # of the stages whose time is not known


def stage_sharing(
    rows: Sequence[TrialRow], seconds: Mapping[str, float], winner: int | None
) -> StageSharing:
    """Arrange the trials' stages as a tree. `seconds` holds each stage's time, by cache key."""
    # A trial's path is the (name, cache key) of each of its stages, in order.
    paths = {row.number: list(row.stages.items()) for row in rows if row.stages}
    params = {row.number: row.params for row in rows}

    def common_params(numbers: list[int]) -> dict[str, Any]:
        common = dict(params[numbers[0]])
        for number in numbers:
            own = params[number]
            common = {key: value for key, value in common.items() if own.get(key, ...) == value}
        return common

    def make_branch(numbers: list[int], depths: slice, **fields: Any) -> StageBranch:
        stages = dict.fromkeys(stage for number in numbers for stage in paths[number][depths])
        return StageBranch(
            stages=list(dict.fromkeys(name for name, _ in stages)),
            trial_count=len(numbers),
            seconds=sum(seconds.get(key, 0) for _, key in stages),
            has_winner=winner in numbers,
            **fields,
        )

    def group_by_stage(numbers: list[int], depth: int) -> list[list[int]]:
        """Group trials by their stage at this depth: the winner's group first, then by size."""
        groups = defaultdict(list)
        for number in numbers:
            if depth < len(paths[number]):
                groups[paths[number][depth]].append(number)
        return sorted(groups.values(), key=lambda group: (winner not in group, -len(group)))

    def build_branches(numbers: list[int], depth: int) -> list[StageBranch]:
        """Return the branches of trials that share all their stages before `depth`."""
        groups = group_by_stage(numbers, depth)
        if not groups:
            return []
        inherited = common_params(numbers)
        shown_groups = [group for group in groups if len(group) > 1][:MAX_BRANCHES_SHOWN]
        branches = []
        for group in shown_groups:
            end = depth + 1
            while group_by_stage(group, end) == [group]:
                end += 1
            common = common_params(group)
            own = {key: value for key, value in common.items() if key not in inherited}
            children = build_branches(group, end)
            branches.append(make_branch(group, slice(depth, end), params=own, children=children))

        other_groups = [group for group in groups if group not in shown_groups]
        if other_groups:
            others = [number for group in other_groups for number in group]
            merged = make_branch(others, slice(depth, None), variant_count=len(other_groups))
            branches.append(merged)
        return branches

    used_keys = [key for path in paths.values() for _, key in path]
    distinct_keys = set(used_keys)
    return StageSharing(
        branches=build_branches(list(paths), 0),
        unshared_seconds=sum(seconds.get(key, 0) for key in used_keys),
        shared_seconds=sum(seconds.get(key, 0) for key in distinct_keys),
        untimed_count=len(distinct_keys - seconds.keys()),
    )
