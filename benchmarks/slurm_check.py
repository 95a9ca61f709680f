"""Run cluster/slurm.sh under a real Slurm, as docs/deployment.md describes it.

    apt-get install iproute2 munge slurm-client slurmctld slurmd
    python -m benchmarks.slurm_check [CHECK ...]

Needs Linux, root and the test dependencies. It exits with 1 if a check fails.
"""

import argparse
import json
import os
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

from benchmarks.slurm_cluster import job_processes, output_of, restart_in_namespaces, running_slurm
from tests.execution.watching import mlflow_differences, trials_of, wait_for
from tests.support import ROOT, TINY_OPTIONS, environment, make_tiny

CPU_NODES = ("--partition=cpu", "--cpus-per-task=2", "--gpus-per-node=0")
ONE_NODE = (*CPU_NODES, "--nodes=1")
DEMO_SWEEP = ("sweeps/dwf_search.py", "--data=phantom", "--preset=demo", "--trials=10")
ENDLESS_SWEEP = ("sweeps/cdl_search.py", *TINY_OPTIONS, "--trials=100000")
TIMEOUT_SECONDS = 1800
PRINT_RESOURCES = """
import json
from surg.execution.cluster import connected
with connected():
    import ray
    print(json.dumps([node["Resources"] for node in ray.nodes()]))
"""


@dataclass(frozen=True)
class Job:
    """A job that was submitted to Slurm."""

    id: str
    log: Path

    def field(self, name: str) -> str:
        return output_of("squeue", "-h", "--states=all", f"--job={self.id}", f"--Format={name}")

    def has_ended(self) -> bool:
        return self.field("State") not in ("PENDING", "CONFIGURING", "RUNNING", "COMPLETING")

    def expect_end(self, state: str) -> None:
        """Wait until the job ends, and check its state and that it leaves no process."""
        wait_for(self.has_ended, TIMEOUT_SECONDS)
        assert self.field("State") == state, f"Job {self.id} is {self.field('State')}."
        expect_no_processes()


def submit(options: tuple[str, ...], *command: str) -> Job:
    logs = Path(os.environ["SURG_HOME"]).parent
    output = f"--output={logs}/job-%j.log"
    job_id = output_of("sbatch", "--parsable", output, *options, "cluster/slurm.sh", *command)
    return Job(job_id, logs / f"job-{job_id}.log")


def expect_no_processes() -> None:
    time.sleep(3)
    left = [process.info["name"] for process in job_processes()]
    assert not left, f"These processes outlived their job: {left}"


def complete_trials(sweep: str) -> dict[int, float]:
    return {trial.number: trial.value for trial in trials_of(sweep) if trial.state == "COMPLETE"}


def wait_for_new_trial(job: Job, sweep: str) -> None:
    count = len(complete_trials(sweep))
    wait_for(lambda: job.has_ended() or len(complete_trials(sweep)) > count, TIMEOUT_SECONDS)
    assert not job.has_ended(), f"Job {job.id} is {job.field('State')}."


def expect_no_running_runs(sweep: str) -> None:
    running = [problem for problem in mlflow_differences(sweep) if problem.endswith("is running")]
    assert not running, f"In MLflow, {running}"


def check_defaults() -> None:
    """Without options, Ray gets two nodes with four GPUs and 16 cores each."""
    job = submit((), "python", "-c", PRINT_RESOURCES)
    job.expect_end("COMPLETED")
    [line] = [line for line in job.log.read_text().splitlines() if line.startswith("[{")]
    assert [(node["CPU"], node["GPU"]) for node in json.loads(line)] == [(16, 4)] * 2, line


def check_smoke() -> None:
    """The smoke job passes on one node, and on two."""
    submit(ONE_NODE, "cluster/smoke.py").expect_end("COMPLETED")
    submit(CPU_NODES, "cluster/smoke.py").expect_end("COMPLETED")


def check_sweep() -> None:
    """A sweep finishes on two nodes, and MLflow has its trials."""
    submit(CPU_NODES, *DEMO_SWEEP, "--name=short").expect_end("COMPLETED")
    assert len(complete_trials("short")) == 10
    assert mlflow_differences("short") == []


def check_scancel() -> None:
    """`scancel` ends a sweep. The next job continues it, and stops in order when signalled."""
    job = submit(ONE_NODE, *ENDLESS_SWEEP, "--name=cancelled")
    wait_for_new_trial(job, "cancelled")
    before = complete_trials("cancelled")
    output_of("scancel", job.id)
    job.expect_end("CANCELLED")

    job = submit(ONE_NODE, *ENDLESS_SWEEP, "--name=cancelled")
    wait_for_new_trial(job, "cancelled")
    output_of("scancel", "--batch", "--signal=USR2", job.id)
    job.expect_end("COMPLETED")
    expect_no_running_runs("cancelled")
    assert before.items() < complete_trials("cancelled").items()


def check_requeue() -> None:
    """A job queues again before each time limit, and its sweep continues."""
    job = submit((*ONE_NODE, "--time=4"), *ENDLESS_SWEEP, "--name=requeued")
    for _ in range(2):
        wait_for_new_trial(job, "requeued")
        wait_for(lambda: job.has_ended() or job.field("State") == "PENDING", TIMEOUT_SECONDS)
        assert not job.has_ended(), f"Job {job.id} is {job.field('State')}."
        expect_no_processes()
        expect_no_running_runs("requeued")
        before = complete_trials("requeued")
        # Slurm would hold the job for two minutes.
        output_of("scontrol", "update", f"JobId={job.id}", "StartTime=now")
    wait_for_new_trial(job, "requeued")
    output_of("scancel", job.id)
    job.expect_end("CANCELLED")
    assert before.items() < complete_trials("requeued").items()
    assert not [trial.number for trial in trials_of("requeued") if trial.state == "FAIL"]


CHECKS = {
    "defaults": check_defaults,
    "smoke": check_smoke,
    "sweep": check_sweep,
    "scancel": check_scancel,
    "requeue": check_requeue,
}


def run_check(name: str) -> bool:
    """Run a check, print its result, and return whether it passed."""
    started = time.monotonic()
    passed = True
    try:
        CHECKS[name]()
    except AssertionError:
        passed = False
        traceback.print_exc()
        output_of("scancel", "--me")
        wait_for(lambda: not output_of("squeue", "--noheader"))
        for process in job_processes():
            process.kill()
    result = "passed" if passed else "FAILED"
    print(f"{name}: {result} in {time.monotonic() - started:.0f} s", flush=True)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", choices=CHECKS, help="By default, all.")
    names = parser.parse_args().checks or list(CHECKS)
    restart_in_namespaces("benchmarks.slurm_check")
    os.chdir(ROOT)
    folder = Path(tempfile.mkdtemp(prefix="slurm-"))
    os.environ |= environment(SURG_HOME=folder / "home", RAY_TMPDIR=folder / "tmp")
    # The nodes share this machine's cores with one another, and with other programs.
    os.environ |= {"OMP_NUM_THREADS": "1", "RAY_worker_niceness": "0"}
    print(f"Logs are in {folder}.", flush=True)
    make_tiny()
    with running_slurm(folder):
        print(output_of("sbatch", "--version"), flush=True)
        results = [run_check(name) for name in names]
    if not all(results):
        sys.exit(1)


if __name__ == "__main__":
    main()
