"""Compares the joint search with three other strategies, on one table of measured trials.

    python -m benchmarks.joint_search --measure   # trains every configuration, and writes the table
    python -m benchmarks.joint_search             # simulates each strategy on the table

The table holds each configuration's score on the phantom, and each stage's CPU seconds on one core.
A strategy's compute is the stages that it pays for, its time to propose, and an overhead per trial.
"""

import argparse
import json
import math
import multiprocessing
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import optuna
import torch

from surg.engine.cache import StageCache
from surg.engine.dotted_keys import Values
from surg.execution.task import Outcome
from surg.pipeline.runner import Runner
from surg.pipeline.stage import Node
from surg.pipeline.workspace import Workspace
from surg.search.definition import Definition
from surg.search.space import Parameter, combinations
from surg.search.space_loading import define_sweep, read_space, space_file
from surg.search.strategy.cost_aware import SECONDS_PER_TRIAL, BudgetLeft, group_into_levels
from surg.search.strategy.proposals import Proposer
from surg.search.trial import Trial

TABLE = Path(__file__).with_name("joint_table.json")
CHOICES: dict[str, list[Any]] = {
    "incremental.method": ["mib", "plop", "ewf"],
    "incremental.lr": [3e-4, 1e-3, 3e-3],
    "blend.mode": ["class_aware", "random"],
    "rebalance.alpha": [0.1, 1.0],
    "rebalance.lr": [1e-3, 3e-3],
    "fuse.top_k": [0.01, 0.1, 0.3, 1.0],
    "fuse.lambda": [0.01, 0.1, 0.3, 1.0],
}
STOCK_TRIALS = 100

Proposal = tuple[Values, bool]  # a trial's params, and whether it may use the cache


def joint_grid() -> Definition:
    """Return the built-in joint space, narrowed so that every configuration can be measured."""
    space = read_space(space_file("joint"))
    params = {key: Parameter(choices=choices) for key, choices in CHOICES.items()}
    baseline = {key: value for key, value in space.baseline.items() if key in params}
    narrowed = space.model_copy(update={"params": params, "baseline": baseline})
    return define_sweep(narrowed, "phantom", None, {})


def stage_id(definition: Definition, params: Values, stage: str = "evaluate") -> str:
    """Return the values that affect a stage, which stage_id it in the table."""
    return " ".join(str(params[key]) for key in CHOICES if stage in definition.reach[key])


@dataclass
class TrialCosts:
    definition: Definition
    scores: dict[str, float]  # by the `stage_id` of `evaluate`
    seconds: dict[str, dict[str, float]]  # by stage, then by `stage_id`

    def score(self, params: Values) -> float:
        return self.scores[stage_id(self.definition, params)]

    def stages(self, params: Values) -> dict[tuple[str, str], float]:
        """Return the seconds of each of a trial's stages, by the stage's name and id."""
        ids = {stage: stage_id(self.definition, params, stage) for stage in self.seconds}
        return {(stage, id_): self.seconds[stage][id_] for stage, id_ in ids.items()}


def measure_trials(definition: Definition, cache: Path, trials: list[Values]) -> TrialCosts:
    torch.set_num_threads(1)
    table = TrialCosts(definition, {}, defaultdict(dict))
    dataset = definition.dataset()

    def record_seconds(node: Node) -> None:
        nonlocal clock
        name = stage_id(definition, params, node.name)
        table.seconds[node.name][name] = time.process_time() - clock
        clock = time.process_time()

    runner = Runner(StageCache(cache), Workspace(torch.device("cpu")), on_computed=record_seconds)
    for params in trials:
        recipe = definition.recipe(params)
        plan = recipe.plan(dataset, "float32")
        clock = time.process_time()
        metrics = recipe.metrics(runner.run(plan).entries)
        table.scores[stage_id(definition, params)] = metrics[definition.space.objective.metric]
    print(f"Measured {stage_id(definition, trials[0], 'incremental-1')}", flush=True)
    return table


def measure(definition: Definition, jobs: int) -> TrialCosts:
    """Train every configuration. Those that share their increments go to the same process."""
    grid = list(combinations(definition.space.params, definition.values))
    by_increments = groupby(grid, lambda params: stage_id(definition, params, "incremental-1"))
    groups = [list(group) for _, group in by_increments]
    table = TrialCosts(definition, {}, defaultdict(dict))
    context = multiprocessing.get_context("spawn")
    with TemporaryDirectory() as cache, ProcessPoolExecutor(jobs, context) as pool:
        for part in pool.map(partial(measure_trials, definition, Path(cache)), groups):
            table.scores |= part.scores
            for stage, seconds in part.seconds.items():
                table.seconds[stage] |= seconds
    # A stage whose parents happened to have equal weights came from the cache, and was not timed.
    # No strategy could know that beforehand, so it gets the usual cost.
    for params in grid:
        for stage, seconds in table.seconds.items():
            if (name := stage_id(definition, params, stage)) not in seconds:
                seconds[name] = median(seconds.values())
    charge_features_to_blends(table, grid)
    return table


def charge_features_to_blends(table: TrialCosts, grid: list[Values]) -> None:
    """Move the time to encode a blended set from its first rebalancing to its `blend` stage."""
    id_of = partial(stage_id, table.definition)
    rebalance = table.seconds["rebalance"]
    for blend, group in groupby(grid, lambda params: id_of(params, "blend")):
        first, *others = dict.fromkeys(id_of(params, "rebalance") for params in group)
        surplus = max(rebalance[first] - median(rebalance[other] for other in others), 0)
        rebalance[first] -= surplus
        table.seconds["blend"][blend] += surplus


def stock_tpe(table: TrialCosts, seed: int) -> Iterator[Proposal]:
    """Yield the trials of Optuna's default TPE, each of which pays for the whole pipeline."""
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed))
    study.enqueue_trial(table.definition.space.baseline)
    for _ in range(STOCK_TRIALS):
        trial = study.ask()
        params = {key: trial.suggest_categorical(key, choices) for key, choices in CHOICES.items()}
        yield params, False
        study.tell(trial, table.score(params))


def our_proposer(table: TrialCosts, seed: int, *, cost_aware: bool) -> Iterator[Proposal]:
    """Yield the trials that a surg sweep would run."""
    definition = table.definition
    space = definition.space.model_copy(update={"cost_aware": cost_aware})
    values = definition.values | {"seed": seed}  # in a simulation, only the sampler reads it
    proposer = Proposer(definition.model_copy(update={"space": space, "values": values}), [])
    propose = partial(proposer.propose, BudgetLeft(seconds=1e9))  # as with a long `--timeout`
    for number, params in enumerate(iter(propose, None)):
        yield params, True
        seconds = {stage: cost for (stage, _), cost in table.stages(params).items()}
        outcome = Outcome(stage_seconds=seconds)
        score = table.score(params)
        proposer.tell(Trial(number, "COMPLETE", params, (score,), outcome, None, None))


def stage_by_stage(table: TrialCosts, seed: int) -> Iterator[Proposal]:
    """Yield every value of one stage at a time, from the baseline, keeping the best of each."""
    space = table.definition.space
    best = space.baseline
    yield best, True
    for keys in group_into_levels(table.definition):
        level = {key: space.params[key] for key in keys}
        trials = [best | values for values in combinations(level, {})]
        yield from ((params, True) for params in trials if params != best)
        best = max(trials, key=table.score)


STRATEGIES: dict[str, Callable[[TrialCosts, int], Iterator[Proposal]]] = {
    "Joint search": partial(our_proposer, cost_aware=True),
    "TPE with our cache": partial(our_proposer, cost_aware=False),
    "Stage by stage": stage_by_stage,
}


def cost_and_score(
    table: TrialCosts, proposals: Iterable[Proposal]
) -> Iterator[tuple[float, float]]:
    """Yield, for each trial, the seconds spent so far and its score."""
    paid: set[tuple[str, str]] = set()
    spent = 0.0
    clock = time.process_time()
    for params, cached in proposals:
        stages = table.stages(params)
        spent += sum(cost for stage, cost in stages.items() if not (cached and stage in paid))
        spent += SECONDS_PER_TRIAL + time.process_time() - clock
        paid |= stages.keys()
        yield spent, table.score(params)
        clock = time.process_time()


def simulate(table: TrialCosts, seed: int) -> dict[str, Any]:
    """Return the seconds that each strategy takes to reach stock TPE's best score."""
    stock = list(cost_and_score(table, stock_tpe(table, seed)))
    target = max(score for _, score in stock)

    def seconds_to_target(points: Iterable[tuple[float, float]]) -> float:
        return next((spent for spent, score in points if score >= target), math.inf)

    return {
        "target": target,
        "stock_total": stock[-1][0],
        "Stock TPE": seconds_to_target(stock),
        **{
            name: seconds_to_target(cost_and_score(table, run(table, seed)))
            for name, run in STRATEGIES.items()
        },
    }


def print_results(table: TrialCosts, runs: list[dict[str, Any]]) -> None:
    targets = [each["target"] for each in runs]
    total = sum(sum(seconds.values()) for seconds in table.seconds.values())
    baseline = table.score(table.definition.space.baseline)
    best = max(table.scores.values())
    staged = max(score for _, score in cost_and_score(table, stage_by_stage(table, 0)))
    print(f"{len(table.scores)} configurations on the phantom, in {total:.0f} CPU seconds.")
    print({stage: round(median(seconds.values()), 2) for stage, seconds in table.seconds.items()})
    print(f"Baseline {baseline:.2f}, best {best:.2f}. Stage by stage ends at {staged:.2f}.")
    print(f"Stock TPE ends at {min(targets):.2f} to {max(targets):.2f} over {len(runs)} seeds,")
    print(f"after {median(run['stock_total'] for run in runs):.0f} s for {STOCK_TRIALS} trials.\n")
    print("|Strategy|Seeds that reach it|Median seconds|Median saving|Range|Against all trials|")
    print("|-|-|-|-|-|-|")
    for name in ("Stock TPE", *STRATEGIES):
        seconds = [run[name] for run in runs]
        savings = [run["Stock TPE"] / run[name] for run in runs]
        print(
            f"|{name}|{sum(map(math.isfinite, seconds))}|{median(seconds):.0f}"
            f"|{median(savings):.1f}×|{min(savings):.1f} to {max(savings):.1f}"
            f"|{median(run['stock_total'] / run[name] for run in runs):.1f}×|"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--measure", action="store_true")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--table", type=Path, default=TABLE)
    options = parser.parse_args()
    definition = joint_grid()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    if options.measure:
        table = measure(definition, options.jobs)
        text = json.dumps({"scores": table.scores, "seconds": table.seconds})
        rounded = json.loads(text, parse_float=lambda number: round(float(number), 4))
        options.table.write_text(json.dumps(rounded) + "\n")
    else:
        table = TrialCosts(definition, **json.loads(options.table.read_text()))
        print_results(table, [simulate(table, seed) for seed in range(options.seeds)])


if __name__ == "__main__":
    main()
