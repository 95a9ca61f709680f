"""The joint search beside three other strategies, replayed on one table of measured trials.

    python -m benchmarks.joint_search --measure   # trains every configuration, and writes the table
    python -m benchmarks.joint_search             # replays the table

The table holds each configuration's score on the phantom, and each stage's CPU seconds on one core.
A strategy's compute is the stages that it pays for, its time to propose, and a charge per trial.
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

from surg.data.store.catalog import dataset_by_id
from surg.engine.cache import StageCache
from surg.engine.dotted_keys import Values
from surg.execution.task import Outcome
from surg.pipeline.loading import build_recipe
from surg.pipeline.runner import Runner
from surg.pipeline.stage import Node
from surg.pipeline.workspace import Workspace
from surg.search.define import define_sweep, read_space, space_file
from surg.search.definition import Definition
from surg.search.space import Parameter, combinations
from surg.search.strategy.cost_aware import SECONDS_PER_TRIAL, group_into_levels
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

Step = tuple[Values, bool]  # a trial's params, and whether it may use the cache


def joint_grid() -> Definition:
    """The built-in joint space, narrowed to what can be measured in full."""
    space = read_space(space_file("joint"))
    params = {key: Parameter(choices=choices) for key, choices in CHOICES.items()}
    baseline = {key: value for key, value in space.baseline.items() if key in params}
    narrowed = space.model_copy(update={"params": params, "baseline": baseline})
    return define_sweep(narrowed, "phantom", None, {})


def identify(definition: Definition, params: Values, stage: str = "evaluate") -> str:
    return " ".join(str(params[key]) for key in CHOICES if stage in definition.reach[key])


@dataclass
class Table:
    definition: Definition
    scores: dict[str, float]
    seconds: dict[str, dict[str, float]]  # by stage, then by the values that reach it

    def score(self, params: Values) -> float:
        return self.scores[identify(self.definition, params)]

    def stages(self, params: Values) -> dict[tuple[str, str], float]:
        names = ((stage, identify(self.definition, params, stage)) for stage in self.seconds)
        return {(stage, name): self.seconds[stage][name] for stage, name in names}


def measure_trials(definition: Definition, cache: Path, trials: list[Values]) -> Table:
    torch.set_num_threads(1)
    table, dataset = Table(definition, {}, defaultdict(dict)), dataset_by_id(definition.dataset_id)

    def computed(node: Node) -> None:
        nonlocal clock
        name = identify(definition, params, node.name)
        table.seconds[node.name][name] = time.process_time() - clock
        clock = time.process_time()

    runner = Runner(StageCache(cache), Workspace(torch.device("cpu")), on_computed=computed)
    for params in trials:
        recipe = build_recipe(definition.pipeline, definition.trial_values(params))
        plan, clock = recipe.plan(dataset, "float32"), time.process_time()
        metrics = recipe.metrics(runner.run(plan).entries)
        table.scores[identify(definition, params)] = metrics[definition.space.objective.metric]
    print(f"Measured {identify(definition, trials[0], 'incremental-1')}", flush=True)
    return table


def measure(definition: Definition, jobs: int) -> Table:
    grid = list(combinations(definition.space.params, definition.values))
    prefixes = [
        list(g) for _, g in groupby(grid, lambda p: identify(definition, p, "incremental-1"))
    ]
    table, context = Table(definition, {}, defaultdict(dict)), multiprocessing.get_context("spawn")
    with TemporaryDirectory() as cache, ProcessPoolExecutor(jobs, context) as pool:
        for part in pool.map(partial(measure_trials, definition, Path(cache)), prefixes):
            table.scores |= part.scores
            for stage, seconds in part.seconds.items():
                table.seconds[stage] |= seconds
    for params in grid:  # equal weights share a stage, but no strategy could know that beforehand
        for stage, seconds in table.seconds.items():
            if (name := identify(definition, params, stage)) not in seconds:
                seconds[name] = median(seconds.values())
    charge_features_to_blends(table, grid)
    return table


def charge_features_to_blends(table: Table, grid: list[Values]) -> None:
    """Whichever rebalancing comes first encodes its blended set, so that is the set's cost."""
    name_of, rebalance = partial(identify, table.definition), table.seconds["rebalance"]
    for blend, group in groupby(grid, lambda params: name_of(params, "blend")):
        first, *others = dict.fromkeys(name_of(params, "rebalance") for params in group)
        surplus = max(rebalance[first] - median(rebalance[other] for other in others), 0)
        rebalance[first] -= surplus
        table.seconds["blend"][blend] += surplus


def stock_tpe(table: Table, seed: int) -> Iterator[Step]:
    """Optuna as it comes, with a whole pipeline per trial."""
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed))
    study.enqueue_trial(table.definition.space.baseline)
    for _ in range(STOCK_TRIALS):
        trial = study.ask()
        params = {key: trial.suggest_categorical(key, choices) for key, choices in CHOICES.items()}
        yield params, False
        study.tell(trial, table.score(params))


def our_proposer(table: Table, seed: int, *, cost_aware: bool) -> Iterator[Step]:
    definition = table.definition
    space = definition.space.model_copy(update={"cost_aware": cost_aware})
    values = definition.values | {"seed": seed}  # in a replay, only the sampler reads it
    proposer = Proposer(definition.model_copy(update={"space": space, "values": values}), [])
    for number, params in enumerate(iter(proposer.propose, None)):
        yield params, True
        seconds = {stage: cost for (stage, _), cost in table.stages(params).items()}
        outcome, score = Outcome(stage_seconds=seconds), table.score(params)
        proposer.tell(Trial(number, "COMPLETE", params, (score,), outcome, None, None))


def stage_by_stage(table: Table, seed: int) -> Iterator[Step]:
    """From the baseline, try all of a stage's values, keep the best, and go on to the next."""
    space = table.definition.space
    yield (best := space.baseline), True
    for keys in group_into_levels(table.definition):
        level = {key: space.params[key] for key in keys}
        trials = [best | values for values in combinations(level, {})]
        yield from ((params, True) for params in trials if params != best)
        best = max(trials, key=table.score)


STRATEGIES: dict[str, Callable[[Table, int], Iterator[Step]]] = {
    "Joint search": partial(our_proposer, cost_aware=True),
    "TPE with our cache": partial(our_proposer, cost_aware=False),
    "Stage by stage": stage_by_stage,
}


def progress(table: Table, steps: Iterable[Step]) -> Iterator[tuple[float, float]]:
    """After each trial: the compute so far, and its score."""
    paid: set[tuple[str, str]] = set()
    spent, clock = 0.0, time.process_time()
    for params, cached in steps:
        stages = table.stages(params)
        spent += sum(cost for stage, cost in stages.items() if not (cached and stage in paid))
        spent += SECONDS_PER_TRIAL + time.process_time() - clock
        paid |= stages.keys()
        yield spent, table.score(params)
        clock = time.process_time()


def replay(table: Table, seed: int) -> dict[str, Any]:
    stock = list(progress(table, stock_tpe(table, seed)))
    target = max(score for _, score in stock)

    def until_target(points: Iterable[tuple[float, float]]) -> float:
        return next((spent for spent, score in points if score >= target), math.inf)

    return {
        "target": target,
        "stock_total": stock[-1][0],
        "Stock TPE": until_target(stock),
        **{
            name: until_target(progress(table, run(table, seed)))
            for name, run in STRATEGIES.items()
        },
    }


def show(table: Table, replays: list[dict[str, Any]]) -> None:
    targets = [each["target"] for each in replays]
    whole = sum(sum(seconds.values()) for seconds in table.seconds.values())
    baseline, best = table.score(table.definition.space.baseline), max(table.scores.values())
    staged = max(score for _, score in progress(table, stage_by_stage(table, 0)))
    print(f"{len(table.scores)} configurations on the phantom, in {whole:.0f} CPU seconds.")
    print({stage: round(median(seconds.values()), 2) for stage, seconds in table.seconds.items()})
    print(f"Baseline {baseline:.2f}, best {best:.2f}. Stage by stage ends at {staged:.2f}.")
    print(f"Stock TPE ends at {min(targets):.2f} to {max(targets):.2f} over {len(replays)} seeds,")
    print(f"after {median(r['stock_total'] for r in replays):.0f} s for {STOCK_TRIALS} trials.\n")
    print("|Strategy|Seeds that reach it|Median seconds|Median saving|Range|Against all trials|")
    print("|-|-|-|-|-|-|")
    for name in ("Stock TPE", *STRATEGIES):
        seconds = [r[name] for r in replays]
        savings = [r["Stock TPE"] / r[name] for r in replays]
        print(
            f"|{name}|{sum(map(math.isfinite, seconds))}|{median(seconds):.0f}"
            f"|{median(savings):.1f}×|{min(savings):.1f} to {max(savings):.1f}"
            f"|{median(r['stock_total'] / r[name] for r in replays):.1f}×|"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--measure", action="store_true")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--table", type=Path, default=TABLE)
    options, definition = parser.parse_args(), joint_grid()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    if options.measure:
        table = measure(definition, options.jobs)
        text = json.dumps({"scores": table.scores, "seconds": table.seconds})
        rounded = json.loads(text, parse_float=lambda number: round(float(number), 4))
        options.table.write_text(json.dumps(rounded) + "\n")
    else:
        table = Table(definition, **json.loads(options.table.read_text()))
        show(table, [replay(table, seed) for seed in range(options.seeds)])


if __name__ == "__main__":
    main()
