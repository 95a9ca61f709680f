"""Measure how often the verdict says "better", with and without a true gain.

    python -m benchmarks.verdict --sweeps 400

Each simulated sweep has 100 trials, scored by mIoU from simulated pixel counts. Every trial has its
own noise on every class of every video. That noise persists: a rerun with a new seed keeps it.
"""

import argparse
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from surg.metrics.counts import ratio_score
from surg.metrics.verdict import Reruns, cross_fitted_verdict, paired_verdict
from surg.search.verdicts.comparison import Comparison

# The share of videos in which each class occurs.
COMMON = (1.0,) * 7
RARE = (1.0, 1.0, 0.9, 0.6, 0.4, 0.25, 0.15)
RERUN_SEEDS = 3


@dataclass(frozen=True)
class Scenario:
    videos: int = 10
    trials: int = 100
    presence: tuple[float, ...] = RARE
    noise: float = 2.0  # the standard deviation of a class's IoU on a video, in points
    noisy_baseline: bool = True  # if not, the winner's noise is all of its apparent gain
    heavy_tails: bool = False
    seed_noise: float = 0.0  # shifts all scores of a run, as when each trial is trained separately
    confirmed: int = 0  # how many of the best trials are rerun with new seeds
    gain: float = 0.0  # in points, of the first `planted` trials
    planted: int = 1


class SimulatedSweep:
    """The IoUs of a baseline, at index 0, and of the trials after it."""

    def __init__(self, scenario: Scenario, rng: np.random.Generator) -> None:
        self.scenario = scenario
        self.rng = rng
        shape = (scenario.videos, len(scenario.presence))
        present = rng.random(shape) < scenario.presence
        self.union = present * rng.lognormal(10, 0.7, shape)  # videos × classes, in pixels
        size = (1 + scenario.trials, *shape)
        noise = rng.standard_t(3, size) / 3**0.5 if scenario.heavy_tails else rng.normal(size=size)
        noise[0] *= scenario.noisy_baseline
        self.iou = rng.uniform(30, 80, shape) + scenario.noise * noise
        self.iou[1 : 1 + scenario.planted] += scenario.gain

    def run(self, indices: list[int]) -> np.ndarray:
        """Run each index with a new seed, and return runs × videos × classes × 3 ratios."""
        seed_noise = self.scenario.seed_noise * self.rng.normal(size=(len(indices), 1, 1))
        intersection = (self.iou[indices] + seed_noise).clip(0, 100) / 100 * self.union
        return np.stack(np.broadcast_arrays(intersection, self.union, self.union), -1)


def simulate(scenario: Scenario, sweeps: int, seed: int = 0) -> dict[str, float]:
    """Return the share of sweeps that end in each verdict.

    Two more keys give the share of "better" under other rules. `naive` tests the winner on the
    videos that selected it, and `interval` uses the cross-fitted interval alone.
    """
    rng = np.random.default_rng(seed)
    outcomes = Counter[str]()
    for _ in range(sweeps):
        sweep = SimulatedSweep(scenario, rng)
        results = sweep.run(list(range(1 + scenario.trials)))
        baseline, trials = results[0], results[1:]
        ranking = np.argsort(-ratio_score(trials.sum(1))).tolist()
        if scenario.confirmed:
            shortlist = ranking[: scenario.confirmed]
            trial_runs = {index: sweep.run([1 + index] * RERUN_SEEDS) for index in shortlist}
            reruns = Reruns(trial_runs, sweep.run([0] * RERUN_SEEDS))
            best = max(trial_runs.values(), key=lambda runs: ratio_score(runs.sum(1)).mean())
            naive = paired_verdict(best, reruns.baseline)
        else:
            reruns = None
            naive = paired_verdict(trials[ranking[0]][None], baseline[None])
        verdict = cross_fitted_verdict(trials, baseline, reruns=reruns)
        retrained = "base" if scenario.seed_noise else None
        comparison = Comparison(metric="val/miou", verdict=verdict, retrained=retrained)
        outcomes[comparison.word] += 1
        outcomes["interval"] += verdict.word == "better"
        outcomes["naive"] += naive.word == "better"
    keys = ("better", "worse", "cannot tell", "naive", "interval")
    return {key: outcomes[key] / sweeps for key in keys}


EQUAL_TRIALS = {
    "10 videos, rare classes": Scenario(),
    "8 videos, rare classes": Scenario(videos=8),
    "5 videos, rare classes": Scenario(videos=5),
    "40 videos, rare classes": Scenario(videos=40),
    "10 videos, every class in each": Scenario(presence=COMMON),
    "10 videos, one class in half of them": Scenario(presence=(0.5,)),
    "10 videos, heavy-tailed luck": Scenario(heavy_tails=True),
    "10 videos, a baseline without luck": Scenario(presence=COMMON, noisy_baseline=False),
    "10 videos, the same with 10 trials": Scenario(
        presence=COMMON, noisy_baseline=False, trials=10
    ),
    "10 videos, one trial": Scenario(trials=1),
    "10 videos, top 3 confirmed": Scenario(confirmed=3),
    "10 videos, top 3 confirmed, seeds ±0.3": Scenario(confirmed=3, seed_noise=0.3),
    "10 videos, top 3 confirmed, seeds ±1": Scenario(confirmed=3, seed_noise=1),
    "10 videos, unconfirmed, seeds ±1": Scenario(seed_noise=1),
    "4 videos": Scenario(videos=4),
}
PLANTED_GAIN = {
    "8 videos, 1 trial gains": Scenario(videos=8),
    "10 videos, 1 trial gains": Scenario(),
    "10 videos, 20 trials gain": Scenario(planted=20),
    "40 videos, 1 trial gains": Scenario(videos=40),
    "4 videos, 1 trial gains": Scenario(videos=4),
}
GAINS = (0.5, 1, 2, 3, 5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--sweeps", type=int, default=400, help="sweeps to simulate for each row")
    sweeps = parser.parse_args().sweeps
    error = (0.05 * 0.95 / sweeps) ** 0.5
    print(f"{sweeps} sweeps a row; the standard error of a rate of 5% is {error:.1%}.\n")

    print("| All trials equal | better | worse | better, without cross-fitting |")
    print("|---|---|---|---|")
    for name, scenario in EQUAL_TRIALS.items():
        rates = simulate(scenario, sweeps)
        print(f"| {name} | {rates['better']:.1%} | {rates['worse']:.1%} | {rates['naive']:.0%} |")
        if scenario.seed_noise and not scenario.confirmed:
            print(f"| the same, by the interval alone | {rates['interval']:.1%} | | |")

    print(f"\n| Planted gain, in points | {' | '.join(map(str, GAINS))} |")
    print("|---|" + "---|" * len(GAINS))
    for name, scenario in PLANTED_GAIN.items():
        powers = [simulate(replace(scenario, gain=gain), sweeps // 4)["better"] for gain in GAINS]
        cells = " | ".join(f"{power:.0%}" for power in powers)
        print(f"| {name} | {cells} |")


if __name__ == "__main__":
    main()
