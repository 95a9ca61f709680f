"""Measure how often the verdict says "better", with and without a true gain.

    python -m benchmarks.verdict --sweeps 1000 --cache FOLDER

A simulated sweep is scored by mIoU, from simulated pixel counts. Every trial has its own luck on
every class of every video. That luck persists: a rerun with a new seed keeps it. In the rows that
name a sampler, luck is a smooth function of the searched keys, and surg's sampler proposes trials.
"""

import argparse
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks.simulated_search import Search, run_search
from surg.metrics.counts import ratio_score
from surg.metrics.selection_bias import count_candidates
from surg.metrics.verdict import Verdict, cross_validated_verdict, paired_verdict
from surg.search.verdicts.comparison import Comparison

# The share of videos in which each class occurs.
COMMON = (1.0,) * 7
RARE = (1.0, 1.0, 0.9, 0.6, 0.4, 0.25, 0.15)
RERUN_SEEDS = 3
MAX_LUCK_FACTOR = 4  # of a very small video, with `small_videos_vary`


@dataclass(frozen=True)
class Scenario:
    videos: int = 10
    trials: int = 100  # unless there is a search, which has its own number
    search: Search | None = None  # without one, the trials' luck is independent
    search_runs: int = 100  # sweeps beyond this number reuse a search, on other videos
    counted_as: str = "random"  # the sampler that the verdict allows for, if there is no search
    presence: tuple[float, ...] = RARE
    size_spread: float = 1.0  # the standard deviation of a video's log size; 0.94 in Endoscapes
    noise: float = 2.0  # the standard deviation of a class's IoU on a video, in points
    noisy_baseline: bool = True  # if not, the winner's luck is all of its apparent gain
    heavy_tails: bool = False
    small_videos_vary: bool = False  # whether the variance of luck is inverse to the size
    seed_noise: float = 0.0  # shifts all scores of a training, if each trial is trained separately
    folds: int = 1  # each is a training of its own
    confirmed: int = 0  # how many of the best trials are rerun
    confirm_on_folds: bool = False  # one rerun on each fold, instead of new seeds
    gain: float = 0.0  # in points, of the first `planted` trials
    planted: int = 1


class SimulatedSweep:
    """The IoUs of a baseline, at index 0, and of the trials after it."""

    def __init__(
        self, scenario: Scenario, number: int, rng: np.random.Generator, cache: Path | None = None
    ) -> None:
        self.scenario = scenario
        self.rng = rng
        shape = (scenario.videos, len(scenario.presence))
        present = rng.random(shape) < scenario.presence
        video_size = rng.lognormal(0, scenario.size_spread, (scenario.videos, 1))
        size = video_size * rng.lognormal(0, 0.7, shape)
        self.union = present * size * 20_000  # videos × classes, in pixels
        self.folds = video_size[:, 0].argsort().argsort() % scenario.folds  # of similar sizes

        noise = np.full(shape, scenario.noise)
        if scenario.small_videos_vary:
            noise *= np.minimum(size**-0.5, MAX_LUCK_FACTOR)
        if scenario.search:
            features, effects = run_search(scenario.search, number % scenario.search_runs, cache)
            video_luck, training_luck = self._searched_luck(features, effects, noise)
        else:
            video_luck, training_luck = self._independent_luck()
        self.iou = rng.uniform(30, 80, shape) + noise * video_luck  # trials × videos × classes
        self.iou[1 : 1 + scenario.planted] += scenario.gain
        self.ratios = self._ratios(self.iou, training_luck)

    def rerun(self, index: int) -> np.ndarray:
        """Rerun a trial on fresh seeds or folds, and return runs × videos × classes × 3 ratios."""
        folds = self.scenario.folds
        if not self.scenario.confirm_on_folds:
            return self._ratios(self.iou[index], self.rng.normal(size=(RERUN_SEEDS, folds)))
        is_held_out = self.folds == np.arange(folds)[:, None]  # folds × videos
        out_of_fold = self._ratios(self.iou[index], self.rng.normal(size=(1, folds)))
        return out_of_fold * is_held_out[:, :, None, None]

    def _ratios(self, iou: np.ndarray, training_luck: np.ndarray) -> np.ndarray:
        shift = self.scenario.seed_noise * training_luck[:, self.folds, None]
        intersection = (iou + shift).clip(0, 100) / 100 * self.union
        return np.stack(np.broadcast_arrays(intersection, self.union, self.union), -1)

    def _independent_luck(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the luck on videos (trials × videos × classes) and in folds (trials × folds)."""
        scenario = self.scenario
        size = (1 + scenario.trials, *self.union.shape)
        if scenario.heavy_tails:
            video_luck = self.rng.standard_t(3, size) / 3**0.5
        else:
            video_luck = self.rng.normal(size=size)
        video_luck[0] *= scenario.noisy_baseline
        return video_luck, self.rng.normal(size=(1 + scenario.trials, scenario.folds))

    def _searched_luck(
        self, features: np.ndarray, effects: np.ndarray, noise: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return luck as `_independent_luck` does, drawn to add up to what the sampler saw.

        A sampler sees only the score. Drawing the videos given the score has the same distribution
        as drawing them first, and lets one slow search serve many scenarios.
        """
        class_size = self.union.sum(0)
        weights = self.union / np.maximum(class_size, 1e-9) / np.count_nonzero(class_size)
        fold_weights = np.bincount(self.folds, weights.sum(1))
        # How much each source of luck moves the score.
        influence = np.append(weights * noise, fold_weights * self.scenario.seed_noise)
        influence /= np.linalg.norm(influence)
        parts = self.rng.normal(size=(len(effects), len(influence)))  # features × sources
        parts += np.outer(effects - parts @ influence, influence)
        video_luck, training_luck = np.split(features @ parts, [weights.size], axis=1)
        return video_luck.reshape(-1, *weights.shape), training_luck


def compare_winner(sweep: SimulatedSweep) -> tuple[int, Verdict, Verdict]:
    """Return the winner's index, its verdict, and a verdict that ignores selection and folds."""
    scenario = sweep.scenario
    ranking = 1 + np.argsort(-ratio_score(sweep.ratios[1:].sum(1)))
    search = scenario.search or Search(scenario.counted_as, scenario.trials)
    candidates = count_candidates(search.trials, search.optuna_sampler, search.keys)
    if scenario.confirmed:
        reruns = {index: sweep.rerun(index) for index in ranking[: scenario.confirmed]}
        winner = max(reruns, key=lambda index: ratio_score(reruns[index].sum(1)).mean())
        runs = reruns[winner], sweep.rerun(0)
        verdict = paired_verdict(*runs, candidates=candidates, shortlist=len(reruns))
        return winner, verdict, paired_verdict(*runs)

    winner = ranking[0]
    runs = sweep.ratios[[winner]], sweep.ratios[[0]]
    if scenario.folds > 1 and scenario.seed_noise:
        trials, baseline = sweep.ratios[ranking], sweep.ratios[0]
        verdict = cross_validated_verdict(trials, baseline, sweep.folds, candidates=candidates)
    else:
        verdict = paired_verdict(*runs, candidates=candidates)
    return winner, verdict, paired_verdict(*runs)


def simulate(
    scenario: Scenario, sweeps: int, seed: int = 0, cache: Path | None = None
) -> dict[str, float]:
    """Return the share of sweeps that end in each verdict.

    `naive` is the share of "better" by a test that ignores selection and folds, and `bias` is the
    mean of the reported gain minus the winner's true gain.
    """
    rng = np.random.default_rng(seed)
    words = Counter[str]()
    errors = []
    for number in range(sweeps):
        winner, verdict, naive = compare_winner(SimulatedSweep(scenario, number, rng, cache))
        retrained = "base" if scenario.seed_noise else None
        comparison = Comparison(metric="val/miou", verdict=verdict, retrained=retrained)
        words[comparison.word] += 1
        words["naive"] += naive.word == "better"
        true_gain = scenario.gain if winner <= scenario.planted else 0
        errors.append(verdict.gain - true_gain)
    rates = {key: words[key] / sweeps for key in ("better", "worse", "cannot tell", "naive")}
    return rates | {"bias": float(np.mean(errors))}


TPE = Scenario(search=Search("tpe", 100))
GP = Scenario(search=Search("gp", 30), search_runs=50)
MANY_VIDEOS = Scenario(videos=40, size_spread=0)
CROSS_VALIDATED = Scenario(videos=38, trials=30, folds=5, seed_noise=1)
EQUAL_TRIALS = {
    "TPE": TPE,
    "TPE, curved effects": Scenario(search=Search("tpe", 100, curved=True)),
    "TPE, videos of one size with every class": replace(TPE, size_spread=0, presence=COMMON),
    "TPE, 5 videos": replace(TPE, videos=5),
    "TPE, 30 trials, 40 videos of one size": replace(MANY_VIDEOS, search=Search("tpe", 30)),
    "TPE, 20 keys, 40 videos of one size": replace(
        MANY_VIDEOS, search=Search("tpe", 100, keys=20), search_runs=50
    ),
    "GP, 30 trials": GP,
    "GP, 30 trials, 40 videos of one size": replace(GP, videos=40, size_spread=0),
    "Cost-aware": Scenario(search=Search("cost-aware", 100)),
    "Independent trials": Scenario(),
    "One trial": Scenario(trials=1),
    "A baseline without luck": Scenario(noisy_baseline=False),
    "Heavy-tailed luck": Scenario(heavy_tails=True),
    "Small videos vary more": Scenario(small_videos_vary=True),
    "Seeds ±1, unconfirmed": Scenario(seed_noise=1),
    "Seeds ±1, top 3 confirmed": Scenario(seed_noise=1, confirmed=3),
    "Seeds ±3, top 3 confirmed": Scenario(seed_noise=3, confirmed=3),
    "Seeds ±0.3, top 3 confirmed, TPE": replace(TPE, seed_noise=0.3, confirmed=3),
    "Seeds ±1, top 3 confirmed on 5 folds": replace(
        CROSS_VALIDATED, confirmed=3, confirm_on_folds=True
    ),
    "5 folds": CROSS_VALIDATED,
    "5 folds, TPE": replace(CROSS_VALIDATED, search=Search("tpe", 30)),
    "5 folds, GP": replace(CROSS_VALIDATED, search=GP.search, search_runs=GP.search_runs),
    "5 folds, cost-aware": replace(CROSS_VALIDATED, search=Search("cost-aware", 30)),
    "5 folds, TPE, 8 videos": replace(CROSS_VALIDATED, search=Search("tpe", 30), videos=8),
    "3 folds, TPE": replace(CROSS_VALIDATED, search=Search("tpe", 30), folds=3),
    "3 folds, TPE, seeds ±3": replace(
        CROSS_VALIDATED, search=Search("tpe", 30), folds=3, seed_noise=3
    ),
    "3 folds, 3 trials, seeds ±3": replace(CROSS_VALIDATED, folds=3, trials=3, seed_noise=3),
}
PLANTED_GAIN = {
    "5 videos": Scenario(videos=5),
    "8 videos": Scenario(videos=8),
    "10 videos": Scenario(),
    "10 videos, small ones vary more": Scenario(small_videos_vary=True),
    "10 videos, a single class": Scenario(presence=(1.0,)),
    "10 videos, one trial, as on the test split": Scenario(trials=1),
    "10 videos, seeds ±1, top 3 confirmed": Scenario(seed_noise=1, confirmed=3),
    "40 videos": Scenario(videos=40),
    "5 folds, shared training": replace(CROSS_VALIDATED, seed_noise=0),
    "5 folds": CROSS_VALIDATED,
    "5 folds, 10 trials": replace(CROSS_VALIDATED, trials=10),
    "5 folds, 12 videos": replace(CROSS_VALIDATED, videos=12),
    "5 folds, luck ±5 on a video": replace(CROSS_VALIDATED, noise=5),
    "3 folds": replace(CROSS_VALIDATED, folds=3),
    "3 folds, 10 trials": replace(CROSS_VALIDATED, folds=3, trials=10),
    "3 folds, 3 trials": replace(CROSS_VALIDATED, folds=3, trials=3),
}
GAINS = (2, 3, 5, 8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--sweeps", type=int, default=1000, help="sweeps to simulate for each row")
    parser.add_argument("--cache", type=Path, help="a folder that stores the samplers' runs")
    options = parser.parse_args()
    sweeps = options.sweeps
    error = (0.05 * 0.95 / sweeps) ** 0.5
    print(f"{sweeps} sweeps a row; the standard error of a rate of 5% is {error:.1%}.\n")

    print("| All trials equal | better | worse | mean `gain` | better, by a plain test |")
    print("|---|---|---|---|---|")
    for name, scenario in EQUAL_TRIALS.items():
        rates = simulate(scenario, sweeps, cache=options.cache)
        cells = "{better:.1%} | {worse:.1%} | {bias:+.2f} | {naive:.0%}".format_map(rates)
        print(f"| {name} | {cells} |", flush=True)

    print(f"\n| True gain, in points | {' | '.join(map(str, GAINS))} |")
    print("|---|" + "---|" * len(GAINS))
    for name, scenario in PLANTED_GAIN.items():
        planted = [replace(scenario, gain=gain, counted_as="tpe") for gain in GAINS]
        powers = [simulate(each, sweeps // 4)["better"] for each in planted]
        cells = " | ".join(f"{power:.0%}" for power in powers)
        print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
