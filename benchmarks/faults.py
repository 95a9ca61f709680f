"""Kill a sweep's driver, workers and nodes at random moments, and count what is lost.

    python -m benchmarks.faults --kills 50

It runs tiny real stages on two Ray nodes with separate homes. Needs the test dependencies.
"""

import argparse
import json
import os
import random
import tempfile
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

import psutil

from tests.execution.watching import mlflow_differences, start, trials_of, wait_for
from tests.services import TwoNodes
from tests.support import TINY_OPTIONS, make_tiny, surg_json

VICTIMS = ("driver", "worker", "node")


def kill_worker(nodes, rng):
    workers = []
    for process in nodes.processes():
        with suppress(psutil.Error):
            workers += [process] * ("RayTrainWorker" in " ".join(process.cmdline()))
    if workers:
        with suppress(psutil.NoSuchProcess):
            rng.choice(workers).kill()
    return bool(workers)


def torment(nodes, words, name, victims, rng, longest_pause):
    """Returns the finished trials that were ever seen, and the kills made."""
    seen, made = {}, Counter()

    def look():
        found = {t.number: (t.params, t.value) for t in trials_of(name) if t.state == "COMPLETE"}
        seen.update(found | seen)
        return len(found)

    driver = start("surg", *words, "--trials", 100_000)
    try:
        for victim in victims:
            if rng.random() < 0.6:  # else the blow may land during start-up or recovery
                wait_for(lambda before=look(): look() > before)  # noqa: B008
            time.sleep(rng.uniform(0, longest_pause))
            look()
            assert driver.poll() is None, "The driver gave up."
            if victim == "driver":
                driver.kill()
                driver.wait()
                driver = start("surg", *words, "--trials", 100_000)
            elif victim == "node":
                nodes.lose_node()
            else:
                wait_for(lambda: kill_worker(nodes, rng))
            made[victim] += 1
    finally:
        driver.kill()
        driver.wait()
    look()
    return seen, made


def audit(words, name, seen):
    """Let the sweep finish, then compare."""
    trials = surg_json(*words, "--trials", len(trials_of(name)) + 2)["trials"]
    final = {trial["number"]: (trial["params"], trial["value"]) for trial in trials}
    return {
        "trials": len(trials),
        "lost": sum(final.get(number) != result for number, result in seen.items()),
        "duplicates": len(trials) - len({json.dumps(t["params"], sort_keys=True) for t in trials}),
        "not_complete": [(t["state"], t["error"]) for t in trials if t["state"] != "COMPLETE"],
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
            words = ["sweep", "cdl", *TINY_OPTIONS, "--name", "faults"]
            victims = rng.choices(VICTIMS, k=options.kills)
            seen, made = torment(nodes, words, "faults", victims, rng, longest_pause=3)
            print(json.dumps({"kills": made} | audit(words, "faults", seen)))


if __name__ == "__main__":
    main()
