"""Runs surg's real samplers on a score that is nothing but luck, for `benchmarks.verdict`.

Every key moves the score a little, as it would on a few videos even if it changed nothing on
average. An adaptive sampler learns these effects and adds them up.
"""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import optuna

from surg.execution.task import Outcome
from surg.search.definition import Definition
from surg.search.space import Space
from surg.search.strategy.proposals import Proposer
from surg.search.trial import Trial

STAGE_SECONDS = {"early": 10.0, "middle": 2.0, "late": 0.5}  # for the cost-aware search

optuna.logging.set_verbosity(optuna.logging.WARNING)


@dataclass(frozen=True)
class Search:
    sampler: str  # `tpe`, `gp`, `random` or `cost-aware`
    trials: int  # after the baseline
    keys: int = 9
    curved: bool = False  # whether a key's effect also has a peak or a dip inside its range

    @property
    def optuna_sampler(self) -> str:
        return "tpe" if self.sampler == "cost-aware" else self.sampler

    def space(self) -> Space:
        """Return a space of keys from -1 to 1, with the baseline at the centre."""
        names = [f"x{index}" for index in range(self.keys)]
        settings = {
            "objective": {"metric": "val/miou", "direction": "maximize"},
            "params": {name: {"low": -1.0, "high": 1.0} for name in names},
            "baseline": dict.fromkeys(names, 0.0),
            "sampler": self.optuna_sampler,
            "cost_aware": self.sampler == "cost-aware",
        }
        return Space.model_validate(settings)

    def features(self, point: np.ndarray) -> np.ndarray:
        """Return the terms in which luck is linear. Their squares sum to 1 on average."""
        if self.curved:
            return np.concatenate([np.sin(np.pi * point), np.cos(np.pi * point)]) / self.keys**0.5
        return point * (3 / self.keys) ** 0.5


@cache
def run_search(search: Search, seed: int, folder: Path | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the trials' features (trials × features), and each feature's effect on the score.

    The baseline comes first. Runs are stored in `folder`, if there is one, and read from there.
    """
    name = f"{search.sampler}-{search.trials}-{search.keys}-{search.curved}-{seed}.npz"
    if folder and (folder / name).exists():
        with np.load(folder / name) as stored:
            return stored["features"], stored["effects"]

    feature_count = len(search.features(np.zeros(search.keys)))
    effects = np.random.default_rng(seed).normal(size=feature_count)
    definition = _define(search.space(), seed)
    proposer = Proposer(definition, [])
    rows = []
    for number in range(1 + search.trials):
        params = proposer.propose()
        assert params is not None
        rows.append(search.features(np.array([params[key] for key in definition.space.params])))
        score = 60 + float(rows[-1] @ effects)
        outcome = Outcome(stage_seconds=STAGE_SECONDS)
        proposer.tell(Trial(number, "COMPLETE", params, (score,), outcome, None, None))

    features = np.array(rows)
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        np.savez(folder / name, features=features, effects=effects)
    return features, effects


def _define(space: Space, seed: int) -> Definition:
    """Return a definition with no data or recipe, whose keys are spread over three stages."""
    stages = list(STAGE_SECONDS)
    return Definition(
        dataset_name="",
        dataset_id="",
        dataset_digest="",
        pipeline="",
        values={"seed": seed} | space.baseline,
        inputs={},
        space=space,
        reach={key: stages[index % len(stages) :] for index, key in enumerate(space.params)},
    )
