"""An Optuna loop in one process, which starts from saved upstream checkpoints.

python -m benchmarks.by_hand JOB_FILE
"""

import json
import sys
import time
from pathlib import Path

import optuna


def bench_for(job):
    if job["pipeline"] == "rosis":
        from benchmarks.by_hand_prompts import PromptBench

        return PromptBench(job)
    from benchmarks.by_hand_surgcss import SurgCSSBench

    return SurgCSSBench(job)


def main(job_file):
    job = json.loads(Path(job_file).read_text())
    bench = bench_for(job)
    ends = []

    def objective(trial):
        for key, (low, high) in job["ranges"].items():  # the sampler's cost, as in a real search
            trial.suggest_float(key, low, high)
        value = bench.score(job["configurations"][trial.number])
        ends.append(time.time())
        return value

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(direction="maximize")
    study.optimize(objective, n_trials=len(job["configurations"]))
    print(json.dumps({"values": [trial.value for trial in study.trials], "ends": ends}))


if __name__ == "__main__":
    main(sys.argv[1])
