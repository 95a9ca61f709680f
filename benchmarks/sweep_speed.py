"""Times a surg sweep, and other ways to run the same trials. Each way is called an arm.

Every arm starts from the same saved upstream stages, tries the same configurations, and must give
the same scores. Time per trial leaves out an arm's start and its first trial; the total has both.
"""

import json
import os
import shutil
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

from benchmarks.measure import measure
from surg.home import surg_home
from surg.pipeline.runner import Runner
from surg.progress import Progress
from surg.search.record import open_sweep
from surg.search.space_loading import define_sweep, read_space, space_file
from surg.training.device import best_precision

INTERFACES = ("surg sweep", "ray job submit", "Python API")
LIBRARY_DEFAULTS = {"GOMP_SPINCOUNT": 300_000}  # which importing surg would otherwise change
PEERS = {  # name → its module, and its environment variables
    "stages alone": ("benchmarks.bare_stages", {}),
    "by hand": ("benchmarks.by_hand", LIBRARY_DEFAULTS),
    "stock": ("benchmarks.stock", LIBRARY_DEFAULTS),
}
API_CALL = "import sys, json, surg; surg.sweep(**json.loads(sys.argv[1]))"


@dataclass(frozen=True, kw_only=True)
class Contest:
    """One sweep to time, and the arms that run it."""

    space: str  # a built-in name, or a file
    data: str
    settings: dict
    last_shared: str  # the last stage that every arm starts with
    tolerance: float  # in points of the objective
    trials: dict[str, int]  # of each arm; ours come first, and choose the configurations

    @property
    def set_flags(self):
        return [f"--set={key}={json.dumps(value)}" for key, value in self.settings.items()]


@dataclass(frozen=True, kw_only=True)
class ArmResult:
    """One arm's scores, times and memory."""

    arm: str
    configurations: list[dict]
    values: list[float]
    ends: list[float]  # the Unix time at which each trial ended
    started: float
    seconds: float
    peak_gb: float
    first_began: float | None = None

    @property
    def per_trial(self):
        """Seconds per trial, after the first."""
        return (self.ends[-1] - self.ends[0]) / (len(self.ends) - 1)

    def difference(self, reference):
        """Return the largest score difference, over the configurations that both arms tried."""
        return max(
            abs(value - reference.values[reference.configurations.index(params)])
            for params, value in zip(self.configurations, self.values, strict=True)
            if params in reference.configurations
        )


def save_upstream(contest):
    """Compute the shared stages. Return the peers' job description, and the stages' folders."""
    space = read_space(space_file(contest.space))
    definition = define_sweep(space, contest.data, None, contest.settings)
    recipe = definition.recipe(definition.space.baseline)
    with Progress() as progress:
        runner = Runner(report=progress)
        precision = best_precision(runner.workspace.device)
        plan = recipe.plan(definition.dataset(), precision)
        shared_count = [node.name for node in plan].index(contest.last_shared) + 1
        entries = runner.run(plan[:shared_count]).entries
    folders = {
        name: runner.cache.root / entry.key / entry.manifest.attempt
        for name, entry in entries.items()
    }
    saved = {name: str(folder) for name, folder in folders.items()}
    job = {
        "pipeline": definition.pipeline,
        "values": definition.values,
        "metric": space.objective.metric,
        "dataset_id": definition.dataset_id,
        "precision": precision,
        "saved": saved | {"model": saved.get(plan[-1].parents.get("model"))},
        "ranges": {
            key: (parameter.low, parameter.high)
            for key, parameter in definition.space.params.items()
            if parameter.high
        },
    }
    return job, [folder.parent for folder in folders.values()]


@contextmanager
def new_home(upstream):
    """Switch to a home that holds only the data and the upstream stages."""
    with tempfile.TemporaryDirectory(dir=surg_home()) as home:
        shutil.copytree(surg_home() / "datasets", Path(home, "datasets"), copy_function=os.link)
        for folder in upstream:
            shutil.copytree(folder, Path(home, "cache", folder.name), copy_function=os.link)
        with patch.dict(os.environ, SURG_HOME=home):
            yield


@contextmanager
def running_head():
    head = measure("surg", "cluster", "up", "--json").json()
    try:
        yield head
    finally:
        measure("surg", "cluster", "down")


def run_ours(interface, contest, name="timed", head=None):
    """Time the sweep through one of surg's interfaces."""
    if interface == "ray job submit" and head is None:
        with running_head() as head:
            return run_ours(interface, contest, name, head)
    count = contest.trials[interface]
    flags = ["--data", contest.data, "--name", name, "--trials", count, *contest.set_flags]
    if interface == "surg sweep":
        command = ["surg", "sweep", contest.space, *flags]
    elif interface == "ray job submit":
        command = ["ray", "job", "submit", "--address", head["jobs_url"], "--"]
        command += [f"sweeps/{contest.space}_search.py", *flags]
    else:
        call = {"space": contest.space, "data": contest.data, "name": name, "trials": count}
        command = [sys.executable, "-c", API_CALL, json.dumps(call | {"set": contest.settings})]
    measured = measure(*command, also=head and head["pid"])
    trials = open_sweep(name).trials()
    ends = [trial.ended.timestamp() for trial in trials]
    return ArmResult(
        arm=interface,
        configurations=[trial.params for trial in trials],
        values=[trial.value for trial in trials],
        ends=ends,
        first_began=ends[0] - trials[0].outcome.seconds,
        **measured.figures(),
    )


def run_peer(name, job, configurations):
    """Time one of the other arms on the same configurations."""
    module, variables = PEERS[name]
    job_file = surg_home() / "job.json"
    job_file.write_text(json.dumps(job | {"configurations": configurations}))
    measured = measure(sys.executable, "-m", module, job_file, **variables)
    return ArmResult(
        arm=name, configurations=configurations, **measured.json(), **measured.figures()
    )


def compare(contest):
    """Return each arm's result. Exit if their scores differ, or if all trials score alike."""
    job, upstream = save_upstream(contest)
    results = []
    for arm, count in contest.trials.items():
        with new_home(upstream):
            if arm in INTERFACES:
                results.append(run_ours(arm, contest))
            else:
                results.append(run_peer(arm, job, results[0].configurations[:count]))
        if results[-1].difference(results[0]) > contest.tolerance:
            sys.exit(f"The scores differ: {results[-1]} against {results[0]}")
    if max(results[0].values) - min(results[0].values) <= contest.tolerance:
        sys.exit(f"All trials score alike, so equal scores would prove nothing: {results[0]}")
    return results
