"""Runs slurm.sh for real, with fake Slurm commands that keep every node on loopback."""

import os
import signal
import subprocess
import time
from tempfile import TemporaryDirectory

import psutil
import pytest

from tests.cluster.files import CLUSTER, assert_no_telemetry, read_environment, write_fake_program
from tests.support import ROOT, environment

SCRIPT = CLUSTER / "slurm.sh"
# In place of Python, and so of Ray: a node records how it was started, and then idles.
FAKE_PYTHON = """
if [[ $1 == *await_nodes.py ]]; then
  until [[ -f $LOG/node$2.started ]]; do sleep 0.02; done
  exit
fi
echo "$@" > "$LOG/$NODE.words"; env -0 > "$LOG/$NODE.environment"; echo $$ > "$LOG/$NODE.pid"
touch "$LOG/$NODE.started"
exec sleep 60
"""


@pytest.fixture
def allocation(tmp_path):
    """Return the variables of a job on two nodes, with fake Slurm commands on its PATH."""
    write_fake_program(tmp_path, "getent", 'echo "${ADDRESS:-127.0.0.1} STREAM $2"')
    write_fake_program(
        tmp_path,
        "scontrol",
        'if [[ $1 == show ]]; then seq -f node%g 2; else echo "$@" > "$LOG/scontrol.log"; fi',
    )
    write_fake_program(
        tmp_path,
        "srun",
        """while [[ $1 == --* ]]; do [[ $1 == --nodelist=* ]] && export NODE=${1#*=}; shift; done
        SURG_HOME=$LOG/$NODE exec "$@" """,
    )
    with TemporaryDirectory() as short_path:  # Ray's sockets need a short path
        yield {
            "PATH": f"{tmp_path}{os.pathsep}{environment()['PATH']}",
            "LOG": str(tmp_path),
            "RAY_TMPDIR": short_path,
            "SLURM_JOB_ID": "7",
            "SLURM_JOB_NODELIST": "node[1-2]",
            "SLURM_CPUS_PER_TASK": "1",
        }


@pytest.fixture
def submit(allocation, tmp_path):
    """Return a function that starts the script, with a fake Python in place of Ray.

    The script gets none of this process's variables, in which telemetry is already off.
    """
    write_fake_program(tmp_path, "python", FAKE_PYTHON)

    def start(*words, **variables):
        return subprocess.Popen(
            [SCRIPT, *words],
            cwd=ROOT,
            env=allocation | variables,
            stderr=subprocess.PIPE,
            text=True,
        )

    return start


def running_nodes(folder):
    return [path.stem for path in folder.glob("*.pid") if psutil.pid_exists(int(path.read_text()))]


def test_the_script_passes_shellcheck():
    subprocess.run(["shellcheck", SCRIPT], env=environment(), check=True)


def test_nodes_send_no_telemetry_and_share_a_fresh_token_that_no_command_line_shows(
    submit, tmp_path
):
    tokens = []
    for _ in range(2):
        for marker in tmp_path.glob("*.started"):
            marker.unlink()
        assert submit("sh", "-c", "exit 3", SLURM_GPUS_ON_NODE="4").wait() == 3
        head, worker = (read_environment(tmp_path / f"node{n}.environment") for n in (1, 2))
        tokens.append(head["RAY_AUTH_TOKEN"])
        assert worker["RAY_AUTH_TOKEN"] == tokens[-1] and len(tokens[-1]) == 64
    assert tokens[0] != tokens[1]
    for number, variables in enumerate((head, worker), 1):
        assert_no_telemetry(variables)
        assert variables["RAY_AUTH_MODE"] == "token"
        words = (tmp_path / f"node{number}.words").read_text()
        assert words.startswith("cluster/quiet_ray.py start") and "--num-gpus=4" in words
        assert ("--include-dashboard=false" in words) == (number == 1)
        assert tokens[-1] not in words
    assert running_nodes(tmp_path) == []


def test_a_public_address_is_refused_before_any_node_starts(submit, tmp_path):
    job = submit("true", ADDRESS="203.0.113.5")  # never contacted: only the fakes see it
    assert job.wait() == 2 and "NODE_SUFFIX" in job.stderr.read()
    assert not list(tmp_path.glob("*.started"))


def test_a_node_that_cannot_start_ends_the_job(submit, tmp_path):
    write_fake_program(tmp_path, "python", "[[ $1 == *await_nodes.py ]] && exec sleep 60; exit 1")
    job = submit("true")
    assert job.wait(10) == 1 and "Ray ended on a node" in job.stderr.read()


@pytest.mark.parametrize(
    ("signal_number", "requeued"), [(signal.SIGUSR1, True), (signal.SIGUSR2, False)]
)
def test_the_driver_ends_first_and_only_the_time_limit_requeues(
    submit, tmp_path, signal_number, requeued
):
    write_fake_program(
        tmp_path,
        "driver",
        """trap 'kill -0 "$(cat "$LOG/node1.pid")" && touch "$LOG/closed"; exit' TERM
        touch "$LOG/driver_started"; for _ in {1..500}; do sleep 0.02; done""",
    )
    job = submit("driver")
    while not (tmp_path / "driver_started").exists():
        assert job.poll() is None
        time.sleep(0.02)
    job.send_signal(signal_number)
    assert job.wait(10) == 0
    assert (tmp_path / "closed").exists() and running_nodes(tmp_path) == []
    log = tmp_path / "scontrol.log"
    assert (log.exists() and log.read_text() == "requeue 7\n") == requeued


def test_a_cancelled_job_signals_its_driver_no_second_time_and_does_not_requeue(submit, tmp_path):
    write_fake_program(
        tmp_path,
        "driver",
        """trap 'echo TERM >> "$LOG/signals"' TERM; echo $$ > "$LOG/driver.id"
        until [[ -f $LOG/signals ]]; do sleep 0.02; done
        sleep 0.5""",
    )
    job = submit("driver")
    pid_file = tmp_path / "driver.id"
    while not (pid_file.exists() and pid_file.read_text()):
        assert job.poll() is None
        time.sleep(0.02)
    # Slurm signals both. The pause keeps two signals to the driver from counting as one.
    os.kill(int(pid_file.read_text()), signal.SIGTERM)
    time.sleep(0.1)
    job.terminate()
    assert job.wait(10) == 143
    assert (tmp_path / "signals").read_text() == "TERM\n"
    assert running_nodes(tmp_path) == [] and not (tmp_path / "scontrol.log").exists()
