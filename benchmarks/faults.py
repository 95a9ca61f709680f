"""Kill a sweep's driver, actors and nodes at random moments, and count what is lost.

    python -m benchmarks.faults --kills 50

It runs tiny real stages on two Ray nodes with separate homes. Needs the test dependencies.
"""

import argparse
import json
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path

import psutil

from tests.execution.clusters import TwoNodes
from tests.execution.watching import mlflow_differences, start, trials_of, wait_for
from tests.support import TINY_OPTIONS, make_tiny, surg_json

TARGETS = (
    "driver SIGKILL",
    "driver SIGTERM",
    "worker SIGKILL",
    "worker SIGTERM",
    "trial actor SIGKILL",
    "node lost",
    "node SIGTERM",
    "node drained",
)
PROCESS_NAMES = {"worker": "ray::RayTrainWorker", "trial actor": "ray::WorkerTrial"}
ENDLESS = 100_000  # trials


def signal_actor(nodes, name, signal_number, rng):
    """Send a signal to a random Ray actor of this name, and return whether there was one."""
    actors = []
    for process in nodes.processes():
        with suppress(psutil.Error):
            if name in " ".join(process.cmdline()):
                actors.append(process)
    if actors:
        with suppress(psutil.NoSuchProcess):
            rng.choice(actors).send_signal(signal_number)
    return bool(actors)


def run_with_kills(nodes, arguments, name, targets, rng, max_pause_seconds):
    """Run the sweep `surg ARGUMENTS`, and kill each of the targets in turn.

    Returns:
        The parameters and value of each trial that was ever seen complete, by trial number, and
        the number of kills by target.
    """
    seen = {}
    kills = Counter()

    def poll_complete_trials():
        """Add new complete trials to `seen`, and return how many the study has now."""
        complete = [trial for trial in trials_of(name) if trial.state == "COMPLETE"]
        for trial in complete:
            seen.setdefault(trial.number, (trial.params, trial.value))
        return len(complete)

    def wait_for_next_trial():
        count_before = poll_complete_trials()
        wait_for(lambda: poll_complete_trials() > count_before or driver.poll() is not None)

    def wait_for_running_trials():
        """Wait until the trials that are unfinished now have finished: none may be stranded."""
        unfinished = {trial.number for trial in trials_of(name) if not trial.is_finished}
        wait_for(lambda: all(trials_of(name)[number].is_finished for number in unfinished))

    start_driver = partial(start, "surg", *arguments, "--trials", ENDLESS, output=sys.__stderr__)
    driver = start_driver()
    try:
        for target in targets:
            if rng.random() < 0.6:  # otherwise the kill may come during start-up or recovery
                wait_for_next_trial()
            time.sleep(rng.uniform(0, max_pause_seconds))
            poll_complete_trials()
            assert driver.poll() is None, "The driver exited by itself."
            victim, _, how = target.rpartition(" ")
            if victim == "driver":
                if rng.random() < 0.5:  # a new driver would rescue a trial that this one stranded
                    wait_for_running_trials()
                driver.send_signal(signal.Signals[how])
                driver.wait(60)
                driver = start_driver()
            elif victim == "node":
                nodes.replace_node(how)
            else:
                wait_for(
                    partial(signal_actor, nodes, PROCESS_NAMES[victim], signal.Signals[how], rng)
                )
            kills[target] += 1
            print(f"Kill {kills.total()}: {target}", file=sys.stderr)
        wait_for_running_trials()
    finally:
        driver.kill()
        driver.wait()
    poll_complete_trials()
    return seen, kills


def count_losses(arguments, name, seen):
    """Let the sweep finish, and compare its trials with those seen earlier and with MLflow."""
    trials = surg_json(*arguments, "--trials", len(trials_of(name)) + 2)["trials"]
    final = {trial["number"]: (trial["params"], trial["value"]) for trial in trials}
    distinct_params = {json.dumps(trial["params"], sort_keys=True) for trial in trials}
    not_complete = [trial for trial in trials if trial["state"] != "COMPLETE"]
    return {
        "trials": len(trials),
        "lost": sum(final.get(number) != result for number, result in seen.items()),
        "duplicates": len(trials) - len(distinct_params),
        "not_complete": [(trial["state"], trial["error"]) for trial in not_complete],
        "mlflow_differences": mlflow_differences(name),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = random.Random(options.seed)
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"SURG_HOME": f"{folder}/node-0", "SURG_STORAGE": f"{folder}/storage"}
        with closing(TwoNodes(Path(folder))) as nodes:
            os.environ["RAY_ADDRESS"] = nodes.address
            make_tiny()
            arguments = ["sweep", "cdl", *TINY_OPTIONS, "--name", "faults"]
            targets = rng.choices(TARGETS, k=options.kills)
            seen, kills = run_with_kills(
                nodes, arguments, "faults", targets, rng, max_pause_seconds=3
            )
            losses = count_losses(arguments, "faults", seen)
            print(json.dumps({"ray": version("ray"), "kills": kills} | losses))


if __name__ == "__main__":
    main()
