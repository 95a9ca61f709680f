"""Run surg's stages in one process, without Ray, Optuna or MLflow.

This gives the least time that a sweep's trial could take.

    python -m benchmarks.bare_stages JOB_FILE
"""

import json
import sys
import time
from pathlib import Path

from surg.data.store.catalog import dataset_by_id
from surg.pipeline.loading import build_recipe
from surg.pipeline.runner import Runner


def main(job_file):
    job = json.loads(Path(job_file).read_text())
    runner = Runner()
    dataset = dataset_by_id(job["dataset_id"])
    values = []
    end_times = []
    for params in job["configurations"]:
        recipe = build_recipe(job["pipeline"], job["values"] | params)
        state = runner.run(recipe.plan(dataset, job["precision"]))
        values.append(recipe.metrics(state.entries)[job["metric"]])
        end_times.append(time.time())
    print(json.dumps({"values": values, "ends": end_times}))


if __name__ == "__main__":
    main(sys.argv[1])
