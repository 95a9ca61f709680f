"""How often the verdict says "better": when no trial is, and when one is by a planted gain.

    python -m benchmarks.verdict --sweeps 400

Each simulated sweep has 100 trials, scored by mIoU from simulated pixel counts. Every trial has its
own luck on every class of every video, and that luck lasts: a rerun on a fresh seed keeps it.
"""

import argparse
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from surg.metrics.counts import ratio_score
from surg.metrics.verdict import Reruns, cross_fitted_verdict, paired_verdict
from surg.search.verdicts.comparison import Comparison

# The share of videos in which each class shows.
COMMON = (1.0,) * 7
RARE = (1.0, 1.0, 0.9, 0.6, 0.4, 0.25, 0.15)


@dataclass(frozen=True)
class World:
    videos: int = 10
    trials: int = 100
    presence: tuple[float, ...] = RARE
    luck: float = 2.0  # the standard deviation of a class's IoU on a video, in points
    lucky_baseline: bool = True  # without luck of its own, the winner's luck is the whole gain
    heavy_tails: bool = False
    seed_luck: float = 0.0  # of a run as a whole, where each trial is a training of its own
    confirmed: int = 0  # so many of the best trials are rerun on three fresh seeds
    gain: float = 0.0  # in points, of the first `planted` trials
    planted: int = 1


class Sweep:
    def __init__(self, world: World, rng: np.random.Generator) -> None:
        self.world, self.rng = world, rng
        shape = (world.videos, len(world.presence))
        shows = rng.random(shape) < world.presence
        self.union = shows * rng.lognormal(10, 0.7, shape)
        size = (1 + world.trials, *shape)
        luck = rng.standard_t(3, size) / 3**0.5 if world.heavy_tails else rng.normal(size=size)
        luck[0] *= world.lucky_baseline
        self.iou = rng.uniform(30, 80, shape) + world.luck * luck
        self.iou[1 : 1 + world.planted] += world.gain

    def run(self, places: list[int]) -> np.ndarray:
        """Place 0 is the published setting."""
        seeds = self.world.seed_luck * self.rng.normal(size=(len(places), 1, 1))
        shared = (self.iou[places] + seeds).clip(0, 100) / 100 * self.union
        return np.stack(np.broadcast_arrays(shared, self.union, self.union), -1)


def simulate(world: World, sweeps: int, seed: int = 0) -> dict[str, float]:
    """The share of sweeps that end in each word.

    `naive` is the share of "better" when the winner is judged on the videos that picked it, and
    `interval` that in which the cross-fitted interval alone would say so.
    """
    rng, words = np.random.default_rng(seed), Counter[str]()
    for _ in range(sweeps):
        sweep = Sweep(world, rng)
        searched = sweep.run(list(range(1 + world.trials)))
        published, trials = searched[0], searched[1:]
        ranking = np.argsort(-ratio_score(trials.sum(1))).tolist()
        reruns, naive = None, (trials[ranking[0]][None], published[None])
        if world.confirmed:
            again = {place: sweep.run([1 + place] * 3) for place in ranking[: world.confirmed]}
            reruns = Reruns(again, sweep.run([0] * 3))
            best = max(again.values(), key=lambda runs: ratio_score(runs.sum(1)).mean())
            naive = best, reruns.published
        verdict = cross_fitted_verdict(trials, published, reruns=reruns)
        retrained = "base" if world.seed_luck else None
        words[Comparison(metric="val/miou", verdict=verdict, retrained=retrained).word] += 1
        words["interval"] += verdict.word == "better"
        words["naive"] += paired_verdict(*naive).word == "better"
    kinds = ("better", "worse", "cannot tell", "naive", "interval")
    return {kind: words[kind] / sweeps for kind in kinds}


EQUAL = {
    "10 videos, rare classes": World(),
    "8 videos, rare classes": World(videos=8),
    "5 videos, rare classes": World(videos=5),
    "40 videos, rare classes": World(videos=40),
    "10 videos, every class in each": World(presence=COMMON),
    "10 videos, one class in half of them": World(presence=(0.5,)),
    "10 videos, heavy-tailed luck": World(heavy_tails=True),
    "10 videos, a baseline without luck": World(presence=COMMON, lucky_baseline=False),
    "10 videos, the same with 10 trials": World(presence=COMMON, lucky_baseline=False, trials=10),
    "10 videos, one trial": World(trials=1),
    "10 videos, top 3 confirmed": World(confirmed=3),
    "10 videos, top 3 confirmed, seeds ±0.3": World(confirmed=3, seed_luck=0.3),
    "10 videos, top 3 confirmed, seeds ±1": World(confirmed=3, seed_luck=1),
    "10 videos, unconfirmed, seeds ±1": World(seed_luck=1),
    "4 videos": World(videos=4),
}
PLANTED = {
    "8 videos, 1 trial gains": World(videos=8),
    "10 videos, 1 trial gains": World(),
    "10 videos, 20 trials gain": World(planted=20),
    "40 videos, 1 trial gains": World(videos=40),
    "4 videos, 1 trial gains": World(videos=4),
}
GAINS = (0.5, 1, 2, 3, 5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--sweeps", type=int, default=400, help="simulated for each row")
    sweeps = parser.parse_args().sweeps
    error = (0.05 * 0.95 / sweeps) ** 0.5
    print(f"{sweeps} sweeps a row; the standard error of a rate of 5% is {error:.1%}.\n")
    print(
        "| All trials equal | better | worse | better, without cross-fitting |\n|---|---|---|---|"
    )
    for name, world in EQUAL.items():
        found = simulate(world, sweeps)
        print(f"| {name} | {found['better']:.1%} | {found['worse']:.1%} | {found['naive']:.0%} |")
        if world.seed_luck and not world.confirmed:
            print(f"| the same, by the interval alone | {found['interval']:.1%} | | |")
    print(f"\n| Planted gain, in points | {' | '.join(map(str, GAINS))} |\n|---|{'---|' * 5}")
    for name, world in PLANTED.items():
        rates = [simulate(replace(world, gain=gain), sweeps // 4)["better"] for gain in GAINS]
        print(f"| {name} | {' | '.join(f'{rate:.0%}' for rate in rates)} |")


if __name__ == "__main__":
    main()
