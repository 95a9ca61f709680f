"""Dealing videos into groups of given shares, with every class in every group where possible."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]

GAP_COST = 1000.0  # of a class that a group lacks, in moved videos
MOST_CHOICES = 600  # videos × groups; a larger deal is mended only by single moves
MOST_NODES = 2000  # bounds the search by work and not by time, so that it repeats
MOST_SECONDS = 20  # a last resort


@dataclass(frozen=True, kw_only=True)
class Deal:
    sizes: Ints  # frames per video
    shows: Flags  # videos × classes
    sources: Ints  # each video's source
    shares: NDArray[np.float64]  # sources × groups; 0 closes a group to a source
    most: Ints  # sources × groups: how many videos may go there
    covered: Flags  # groups × classes: shown by videos whose place is fixed
    priorities: NDArray[np.float64]  # how much each group needs a class


def partition(deal: Deal, rng: np.random.Generator) -> Ints:
    """Each video's group."""
    order = rng.permutation(len(deal.sizes))
    drawn = _draw(deal, order)
    groups = _move_singly(deal, drawn.copy())
    if _may_improve(deal, groups):
        movable = _movable(deal, groups, order)
        if len(movable) * len(deal.covered) <= MOST_CHOICES:
            groups = _solve(deal, groups, movable)
    return groups if np.array_equal(groups, drawn) else _restore_shares(deal, groups, order)


def _draw(deal: Deal, order: Ints) -> Ints:
    """Each video in turn joins the group that is furthest below its share."""
    groups = np.zeros(len(order), np.int64)
    frames, videos = np.zeros(deal.shares.shape), np.zeros(deal.shares.shape)
    for video in order:
        source, size = deal.sources[video], deal.sizes[video]
        shares = deal.shares[source]
        fullness = (frames[source] + size / 2) / np.maximum(shares, 1e-9)
        fullness[frames[source] == 0] = 0
        fullness[(shares == 0) | (videos[source] >= deal.most[source])] = np.inf
        groups[video] = group = fullness.argmin()
        frames[source, group] += size
        videos[source, group] += 1
    return groups


def _showing(deal: Deal, groups: Ints) -> Ints:
    """Groups × classes: how many videos show the class there."""
    counts = [deal.shows[groups == group].sum(axis=0) for group in range(len(deal.covered))]
    return np.asarray(counts + deal.covered, np.int64)


def _members(deal: Deal, groups: Ints) -> Ints:
    """Sources × groups: how many videos are there. Group -1 is none."""
    members = np.zeros_like(deal.most)
    np.add.at(members, (deal.sources[groups >= 0], groups[groups >= 0]), 1)
    return members


def _may_improve(deal: Deal, groups: Ints) -> bool:
    """Whether a group lacks a class that it could have, and a video might be spared for it."""
    showing = _showing(deal, groups)
    within_reach = (deal.shares[deal.sources] > 0).T @ deal.shows
    outranks = deal.priorities[:, None] > deal.priorities  # groups × groups
    spare = (showing > 1).any(axis=0) | (outranks @ (showing > 0))
    return bool(((showing == 0) & within_reach & spare).any())


def _restore_shares(deal: Deal, groups: Ints, order: Ints) -> Ints:
    """Even out the sizes again, with videos that their group can spare."""
    showing, members = _showing(deal, groups), _members(deal, groups)
    excess = -deal.shares * np.bincount(deal.sources, deal.sizes)[:, None]
    np.add.at(excess, (deal.sources, groups), deal.sizes)
    for video in order:
        source, home, size = deal.sources[video], groups[video], deal.sizes[video]
        has_room = (deal.shares[source] > 0) & (members[source] < deal.most[source])
        levels = np.where(has_room, excess[source], np.inf)
        group = levels.argmin()
        spared = members[source, home] > 1 and (showing[home][deal.shows[video]] > 1).all()
        if spared and excess[source, home] - levels[group] > size:
            for place, change in ((home, -1), (group, 1)):
                showing[place] += change * deal.shows[video]
                members[source, place] += change
                excess[source, place] += change * size
            groups[video] = group
    return groups


def _move_singly(deal: Deal, groups: Ints) -> Ints:
    """Move one video at a time, for as long as a move closes more gaps than it opens."""
    showing, members = _showing(deal, groups), _members(deal, groups)
    moved = True
    while moved:
        moved = False
        for group, wanted in np.argwhere(showing == 0):
            videos = np.flatnonzero(deal.shows[:, wanted] & (showing[group, wanted] == 0))
            sources, homes, shows = deal.sources[videos], groups[videos], deal.shows[videos]
            closed = (shows & (showing[group] == 0)).sum(axis=1) * deal.priorities[group]
            opened = (shows & (showing[homes] == 1)).sum(axis=1) * deal.priorities[homes]
            has_room = (deal.shares[sources, group] > 0) & (members < deal.most)[sources, group]
            gains = (closed - opened) * (has_room & (members[sources, homes] > 1))
            if gains.max(initial=0) > 1e-6:
                video, moved = videos[gains.argmax()], True
                for place, change in ((groups[video], -1), (group, 1)):
                    showing[place] += change * deal.shows[video]
                    members[deal.sources[video], place] += change
                groups[video] = group
    return groups


def _movable(deal: Deal, groups: Ints, order: Ints) -> Ints:
    """Videos that show the same classes stand in for each other, so a few of each kind will do."""
    seen: Counter[object] = Counter()
    movable = []
    for video in order:
        kind = deal.sources[video], groups[video], deal.shows[video].tobytes()
        seen[kind] += 1
        if seen[kind] <= len(deal.covered):
            movable.append(video)
    return np.array(movable)


def _solve(deal: Deal, groups: Ints, movable: Ints) -> Ints:
    """Close as many gaps as any assignment can, by few moves: a small integer programme."""
    from scipy import sparse
    from scipy.optimize import Bounds, LinearConstraint, milp

    group_count = len(deal.covered)
    solved = groups.copy()
    solved[movable] = -1
    gaps = (_showing(deal, solved) == 0).T.ravel()  # classes × groups
    staying = _members(deal, solved).ravel()

    # The unknowns are the video × group choices, and then the gaps that stay open.
    def counting(choices: sparse.sparray, open_gaps: sparse.sparray | None = None) -> Any:
        none = sparse.csr_array((choices.shape[0], len(gaps)))
        return sparse.hstack([choices, none if open_gaps is None else open_gaps])

    def by_group(flags: Flags) -> sparse.sparray:
        return sparse.kron(sparse.csr_array(flags.astype(float)), sparse.eye_array(group_count))

    each_video = sparse.kron(sparse.eye_array(len(movable)), np.ones((1, group_count)))
    each_class = counting(by_group(deal.shows[movable].T), sparse.eye_array(len(gaps)))
    each_source = counting(by_group(deal.sources[movable] == np.arange(len(deal.most))[:, None]))
    occupied = _members(deal, groups).ravel() > 0  # no group loses its last video
    moves = (groups[movable, None] != np.arange(group_count)).ravel()
    allowed = (deal.shares[deal.sources[movable]] > 0).ravel()
    result = milp(
        np.concatenate([moves, np.tile(GAP_COST * deal.priorities, deal.shows.shape[1])]),
        constraints=[
            LinearConstraint(counting(each_video), 1, 1),
            LinearConstraint(each_class, gaps, np.inf),
            LinearConstraint(each_source, occupied - staying, deal.most.ravel() - staying),
        ],
        integrality=np.arange(len(moves) + len(gaps)) < len(moves),
        bounds=Bounds(0, np.concatenate([allowed, np.ones(len(gaps))])),
        options={"node_limit": MOST_NODES, "time_limit": MOST_SECONDS, "mip_rel_gap": 1e-6},
    )
    if result.x is None:
        return groups
    solved[movable] = result.x[: len(moves)].reshape(-1, group_count).argmax(axis=1)
    return solved
