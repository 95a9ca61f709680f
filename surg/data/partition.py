"""Dealing videos into groups of given shares, with every class in every group where possible."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]

# What the repair weighs, from least to most: a move, a share missed by 100%, a missing class.
MOVE_COST, SHARE_COST, GAP_COST = 1.0, 60.0, 1000.0
MOST_NODES = 2000  # bounds the search by work and not by time, so that it repeats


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
    groups = _draw(deal, order)
    gaps = _gaps(deal, groups)
    open_to_class = (deal.shares[deal.sources] > 0).T @ deal.shows
    return _repair(deal, groups, order) if (gaps & open_to_class).any() else groups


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


def _gaps(deal: Deal, groups: Ints) -> Flags:
    members = groups == np.arange(len(deal.covered))[:, None]
    return np.asarray(~(deal.covered | members @ deal.shows))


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


def _repair(deal: Deal, drawn: Ints, order: Ints) -> Ints:
    """Close as many gaps as any assignment can, by few moves: a small integer programme."""
    from scipy import sparse
    from scipy.optimize import Bounds, LinearConstraint, milp

    movable = _movable(deal, drawn, order)
    group_count, cells = len(deal.covered), deal.shares.size
    staying = drawn.copy()
    staying[movable] = -1
    gaps = _gaps(deal, staying).T.ravel()  # classes × groups

    def per_cell(groups: Ints, weights: NDArray[np.float64] | None = None) -> NDArray[np.float64]:
        cell = np.where(groups >= 0, deal.sources * group_count + groups, cells)
        return np.bincount(cell, weights, cells + 1)[:cells].astype(float)

    def by_group(matrix: NDArray[np.generic]) -> sparse.sparray:
        return sparse.kron(sparse.csr_array(matrix.astype(float)), sparse.eye_array(group_count))

    fractions = deal.sizes / np.bincount(deal.sources, deal.sizes)[deal.sources]
    of_source = deal.sources[movable] == np.arange(len(deal.shares))[:, None]
    filling = by_group(of_source * fractions[movable])
    missing = deal.shares.ravel() - per_cell(staying, fractions)
    each_once = sparse.kron(sparse.eye_array(len(movable)), np.ones((1, group_count)))
    slack = sparse.eye_array(cells)
    # The unknowns: video × group choices, gaps left open, and each share's error.
    rows: list[tuple[list[Any], ArrayLike, ArrayLike]] = [
        ([each_once, None, None], 1, 1),
        ([by_group(deal.shows[movable].T), sparse.eye_array(len(gaps)), None], gaps, np.inf),
        (
            [by_group(of_source), None, None],
            (per_cell(drawn) > 0) - per_cell(staying),  # no group loses its last video
            deal.most.ravel() - per_cell(staying),
        ),
        ([filling, None, slack], missing, np.inf),
        ([filling, None, -slack], -np.inf, missing),
    ]
    lower = np.concatenate([np.broadcast_to(low, blocks[0].shape[0]) for blocks, low, _ in rows])
    upper = np.concatenate([np.broadcast_to(top, blocks[0].shape[0]) for blocks, _, top in rows])
    moves = (drawn[movable, None] != np.arange(group_count)).ravel()
    gap_costs = np.tile(GAP_COST * deal.priorities, deal.shows.shape[1])
    allowed = (deal.shares[deal.sources[movable]] > 0).ravel()
    result = milp(
        np.concatenate([MOVE_COST * moves, gap_costs, np.full(cells, SHARE_COST)]),
        constraints=LinearConstraint(sparse.block_array([row[0] for row in rows]), lower, upper),
        integrality=np.arange(len(moves) + len(gaps) + cells) < len(moves),
        bounds=Bounds(0, np.concatenate([allowed, np.ones(len(gaps) + cells)])),
        options={"node_limit": MOST_NODES, "mip_rel_gap": 1e-6},
    )
    if result.x is None:
        return drawn
    staying[movable] = result.x[: len(moves)].reshape(-1, group_count).argmax(axis=1)
    return staying
