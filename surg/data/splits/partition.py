"""Divides videos into groups of given sizes, with every class in every group where possible.

A group is a split or a fold. A stratum is a set of videos, usually a source, that is divided
among the groups by itself. A gap is a class that a group lacks.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

IntArray = NDArray[np.int64]
BoolArray = NDArray[np.bool_]

UNASSIGNED = -1
GAP_COST = 1000.0  # moving one video costs 1
MAX_SOLVER_CHOICES = 600  # videos × groups; a larger problem gets only the greedy moves
MAX_SOLVER_NODES = 2000  # limits work and not time, so that the result is reproducible
MAX_SOLVER_SECONDS = 20  # a last resort


@dataclass(frozen=True, kw_only=True)
class PartitionProblem:
    sizes: IntArray  # (videos,): the number of frames
    present: BoolArray  # (videos, classes)
    strata: IntArray  # (videos,)
    shares: NDArray[np.float64]  # (strata, groups): the target share of frames; 0 allows no video
    max_videos: IntArray  # (strata, groups)
    already_present: BoolArray  # (groups, classes): in other videos, whose group is fixed
    priorities: NDArray[np.float64]  # (groups,): the weight of a gap in each group

    @property
    def group_count(self) -> int:
        return len(self.priorities)


def partition(problem: PartitionProblem, rng: np.random.Generator) -> IntArray:
    """Return each video's group: a random assignment, changed as needed to close gaps."""
    order = rng.permutation(len(problem.sizes))
    initial = _assign_by_share(problem, order)
    groups = _close_gaps_greedily(problem, initial.copy())
    if _has_closable_gap(problem, groups):
        movable = _pick_movable(problem, groups, order)
        if len(movable) * problem.group_count <= MAX_SOLVER_CHOICES:
            groups = _close_gaps_optimally(problem, groups, movable)
    if np.array_equal(groups, initial):
        return groups
    return _restore_shares(problem, groups, order)


def _assign_by_share(problem: PartitionProblem, order: IntArray) -> IntArray:
    """Assign each video in turn to the group that is furthest below its share."""
    groups = np.zeros(len(order), np.int64)
    frame_counts = np.zeros(problem.shares.shape)  # (strata, groups)
    video_counts = np.zeros(problem.shares.shape)
    for video in order:
        stratum, size = problem.strata[video], problem.sizes[video]
        shares = problem.shares[stratum]  # (groups,)
        fullness = (frame_counts[stratum] + size / 2) / np.maximum(shares, 1e-9)
        fullness[frame_counts[stratum] == 0] = 0  # so that every group gets a video
        is_closed = (shares == 0) | (video_counts[stratum] >= problem.max_videos[stratum])
        fullness[is_closed] = np.inf
        group = fullness.argmin()
        groups[video] = group
        frame_counts[stratum, group] += size
        video_counts[stratum, group] += 1
    return groups


def _class_counts(problem: PartitionProblem, groups: IntArray) -> IntArray:
    """Return how many videos of each group show each class, as (groups, classes)."""
    counts = [problem.present[groups == group].sum(axis=0) for group in range(problem.group_count)]
    return np.asarray(counts + problem.already_present, np.int64)


def _video_counts(problem: PartitionProblem, groups: IntArray) -> IntArray:
    """Return how many videos of each stratum are in each group, as (strata, groups)."""
    counts = np.zeros_like(problem.max_videos)
    assigned = groups != UNASSIGNED
    np.add.at(counts, (problem.strata[assigned], groups[assigned]), 1)
    return counts


class _Assignment:
    """The videos' groups, with counts that stay up to date as videos move."""

    def __init__(self, problem: PartitionProblem, groups: IntArray) -> None:
        self._problem = problem
        self.groups = groups
        self.class_counts = _class_counts(problem, groups)
        self.video_counts = _video_counts(problem, groups)

    def has_room(self) -> BoolArray:
        """Return whether each group can take another video of each stratum, as (strata, groups)."""
        return (self._problem.shares > 0) & (self.video_counts < self._problem.max_videos)

    def move(self, video: int, new_group: int) -> None:
        old_group, stratum = self.groups[video], self._problem.strata[video]
        self.class_counts[old_group] -= self._problem.present[video]
        self.class_counts[new_group] += self._problem.present[video]
        self.video_counts[stratum, old_group] -= 1
        self.video_counts[stratum, new_group] += 1
        self.groups[video] = new_group


def _close_gaps_greedily(problem: PartitionProblem, groups: IntArray) -> IntArray:
    """Move one video at a time, for as long as a move closes more gaps than it opens."""
    assignment = _Assignment(problem, groups)
    class_counts = assignment.class_counts
    moved = True
    while moved:
        moved = False
        for group, missing_class in np.argwhere(class_counts == 0).tolist():
            if class_counts[group, missing_class] > 0:  # an earlier move closed this gap too
                continue
            candidates = np.flatnonzero(problem.present[:, missing_class])
            strata = problem.strata[candidates]
            old_groups = assignment.groups[candidates]
            present = problem.present[candidates]  # (candidates, classes)
            closed = (present & (class_counts[group] == 0)).sum(axis=1)
            opened = (present & (class_counts[old_groups] == 1)).sum(axis=1)
            gains = closed * problem.priorities[group] - opened * problem.priorities[old_groups]
            is_last_video = assignment.video_counts[strata, old_groups] == 1
            gains *= assignment.has_room()[strata, group] & ~is_last_video
            if gains.max(initial=0) > 1e-6:
                assignment.move(candidates[gains.argmax()], group)
                moved = True
    return assignment.groups


def _has_closable_gap(problem: PartitionProblem, groups: IntArray) -> bool:
    """Return whether a group lacks a class for which another group might give up a video."""
    class_counts = _class_counts(problem, groups)  # (groups, classes)
    allowed = problem.shares[problem.strata] > 0  # (videos, groups)
    reachable = allowed.T @ problem.present  # (groups, classes)
    outranks = problem.priorities[:, None] > problem.priorities  # (groups, groups)
    in_lower_priority_group = outranks @ (class_counts > 0)  # (groups, classes)
    has_spare_video = (class_counts > 1).any(axis=0)  # (classes,)
    available = has_spare_video | in_lower_priority_group
    return bool(((class_counts == 0) & reachable & available).any())


def _pick_movable(problem: PartitionProblem, groups: IntArray, order: IntArray) -> IntArray:
    """Return the videos that the solver may move.

    Videos with the same stratum, group and classes are interchangeable, so a few of each will do.
    """
    seen: Counter[object] = Counter()
    movable = []
    for video in order:
        kind = problem.strata[video], groups[video], problem.present[video].tobytes()
        seen[kind] += 1
        if seen[kind] <= problem.group_count:
            movable.append(video)
    return np.array(movable)


def _close_gaps_optimally(
    problem: PartitionProblem, groups: IntArray, movable: IntArray
) -> IntArray:
    """Close as many gaps as any assignment can, with few moves, by integer programming.

    The variables are a 0 or 1 for each movable video and group, and then a slack for each class
    and group, which is 1 where the gap stays open.
    """
    from scipy import sparse
    from scipy.optimize import Bounds, LinearConstraint, milp

    group_count = problem.group_count
    stratum_count, class_count = len(problem.shares), problem.present.shape[1]
    choice_count, slack_count = len(movable) * group_count, class_count * group_count
    solved = groups.copy()
    solved[movable] = UNASSIGNED

    def without_slack(choices: sparse.sparray) -> sparse.sparray:
        return sparse.hstack([choices, sparse.csr_array((choices.shape[0], slack_count))])

    def count_per_group(selected: BoolArray) -> sparse.sparray:
        """Turn (N, videos) into (N × groups, choices), which counts selected videos by group."""
        return sparse.kron(sparse.csr_array(selected.astype(float)), sparse.eye_array(group_count))

    groups_per_video = sparse.kron(sparse.eye_array(len(movable)), np.ones((1, group_count)))
    one_group_each = LinearConstraint(without_slack(groups_per_video), 1, 1)

    gaps = (_class_counts(problem, solved) == 0).T.ravel()  # (classes × groups,)
    videos_per_class = count_per_group(problem.present[movable].T)
    with_slack = sparse.hstack([videos_per_class, sparse.eye_array(slack_count)])
    gaps_closed_or_paid = LinearConstraint(with_slack, gaps, np.inf)

    in_stratum = problem.strata[movable] == np.arange(stratum_count)[:, None]  # (strata, videos)
    fixed_videos = _video_counts(problem, solved).ravel()  # (strata × groups,)
    min_videos = _video_counts(problem, groups).ravel() > 0  # no group loses its last video
    within_limits = LinearConstraint(
        without_slack(count_per_group(in_stratum)),
        min_videos - fixed_videos,
        problem.max_videos.ravel() - fixed_videos,
    )

    move_costs = (groups[movable, None] != np.arange(group_count)).ravel()  # (choices,)
    gap_costs = np.tile(GAP_COST * problem.priorities, class_count)
    allowed = (problem.shares[problem.strata[movable]] > 0).ravel()  # (choices,)
    result = milp(
        np.concatenate([move_costs, gap_costs]),
        constraints=[one_group_each, gaps_closed_or_paid, within_limits],
        integrality=np.arange(choice_count + slack_count) < choice_count,
        bounds=Bounds(0, np.concatenate([allowed, np.ones(slack_count)])),
        options={
            "node_limit": MAX_SOLVER_NODES,
            "time_limit": MAX_SOLVER_SECONDS,
            "mip_rel_gap": 1e-6,
        },
    )
    if result.x is None:
        return groups
    choices = result.x[:choice_count].reshape(-1, group_count)  # (videos, groups)
    solved[movable] = choices.argmax(axis=1)
    return solved


def _restore_shares(problem: PartitionProblem, groups: IntArray, order: IntArray) -> IntArray:
    """Bring the groups back toward their shares, by moves that open no gap."""
    assignment = _Assignment(problem, groups)
    frames_per_stratum = np.bincount(problem.strata, problem.sizes)
    excess = -problem.shares * frames_per_stratum[:, None]  # (strata, groups): frames over target
    np.add.at(excess, (problem.strata, groups), problem.sizes)
    for video in order:
        stratum, size = problem.strata[video], problem.sizes[video]
        old_group = assignment.groups[video]
        excess_with_room = np.where(assignment.has_room()[stratum], excess[stratum], np.inf)
        new_group = int(excess_with_room.argmin())
        is_last_video = assignment.video_counts[stratum, old_group] == 1
        opens_gap = (assignment.class_counts[old_group][problem.present[video]] == 1).any()
        improves = excess[stratum, old_group] - excess_with_room[new_group] > size
        if improves and not is_last_video and not opens_gap:
            assignment.move(video, new_group)
            excess[stratum, old_group] -= size
            excess[stratum, new_group] += size
    return assignment.groups
