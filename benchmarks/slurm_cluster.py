"""A real Slurm cluster on one machine, whose nodes are network namespaces with no route out."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

CONTROLLER = "controller"
NODES = ("cpu1", "cpu2", "gpu1", "gpu2")
ADDRESSES = {name: f"10.77.0.{number}" for number, name in enumerate((CONTROLLER, *NODES), 1)}
GPUS_PER_NODE = 4
DAEMONS = ("munged", "slurmctld", "slurmd")

SLURM_CONF = """\
ClusterName=surg
SlurmctldHost={controller}
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdSpoolDir={folder}/%n
SlurmdPidFile={folder}/%n.pid
MailProg=/bin/true
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
GresTypes=gpu
# These two leave the machine's cgroups alone.
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
# The nodes claim more than this machine has.
SlurmdParameters=config_overrides
NodeName=cpu[1-2] CPUs=2 RealMemory=8000
NodeName=gpu[1-2] CPUs=16 RealMemory=8000 Gres=gpu:{gpus}
PartitionName=cpu Nodes=cpu[1-2]
PartitionName=gpu Nodes=gpu[1-2] Default=YES
"""


def restart_in_namespaces(module: str) -> None:
    """Run this program again in namespaces of its own, unless it is in them already.

    It then sees only its own processes, which all end with it, and has its own network,
    so it cannot disturb another Slurm or Ray.
    """
    if socket.gethostname() == CONTROLLER and os.getppid() == 1:
        return
    namespaces = ["--net", "--uts", "--mount", "--pid", "--mount-proc", "--kill-child"]
    # The shell stays as process 1, which collects the orphans.
    shell = ["bash", "-c", f'hostname {CONTROLLER}; "$@"; exit', "-"]
    program = [sys.executable, "-m", module, *sys.argv[1:]]
    os.execvp("unshare", ["unshare", *namespaces, *shell, *program])


def output_of(*words: object) -> str:
    return subprocess.check_output(list(map(str, words)), text=True).strip()


def job_processes() -> list[psutil.Process]:
    """Return the live processes other than this program and Slurm's daemons."""
    return [
        process
        for process in psutil.process_iter(["name", "status"])
        if process.pid not in (1, os.getpid())
        and process.info["name"] not in (*DAEMONS, "slurmscriptd")
        and process.info["status"] != psutil.STATUS_ZOMBIE
    ]


@contextmanager
def running_slurm(folder: Path) -> Iterator[None]:
    """Run Slurm for the length of the block, with its files and logs in this folder."""
    _create_network(folder)
    _write_configuration(folder)
    with ExitStack() as daemons:

        def start(log_name: str, *words: str) -> None:
            with (folder / f"{log_name}.log").open("w") as log:
                daemon = daemons.enter_context(subprocess.Popen(words, stdout=log, stderr=log))
            daemons.callback(daemon.terminate)

        munge_files = {name: f"{folder}/munge.{name}" for name in ("key", "pid", "seed")}
        munge_options = [f"--{name}-file={path}" for name, path in munge_files.items()]
        munge_socket = folder / "munge.socket"
        output_of("mungekey", "--keyfile", munge_files["key"])
        start("munged", "munged", "-F", "--force", f"--socket={munge_socket}", *munge_options)
        time.sleep(1)
        start(CONTROLLER, "slurmctld", "-D")
        for node in NODES:
            on_node = ["nsenter", f"--net=/run/netns/{node}", "unshare", "--uts"]
            start(node, *on_node, "sh", "-c", f"hostname {node}; exec slurmd -D")
        _wait_for_idle_nodes(folder)
        yield


def _create_network(folder: Path) -> None:
    hosts = folder / "hosts"
    lines = [f"{address} {name}\n" for name, address in ADDRESSES.items()]
    hosts.write_text("".join(["127.0.0.1 localhost\n", *lines]))
    commands = [
        f"mount --bind {hosts} /etc/hosts",
        "mount --types tmpfs run /run",  # `ip netns` keeps its names there
        "ip link set lo up",
        "ip link add switch up type bridge",
        f"ip address add {ADDRESSES[CONTROLLER]}/24 dev switch",
    ]
    for node in NODES:
        commands += [
            f"ip netns add {node}",
            f"ip link add {node} up master switch type veth peer eth0 netns {node}",
            f"ip -netns {node} address add {ADDRESSES[node]}/24 dev eth0",
            f"ip -netns {node} link set eth0 up",
            f"ip -netns {node} link set lo up",
        ]
    for command in commands:
        output_of(*command.split())


def _write_configuration(folder: Path) -> None:
    configuration = folder / "slurm.conf"
    configuration.write_text(
        SLURM_CONF.format(folder=folder, controller=CONTROLLER, gpus=GPUS_PER_NODE)
    )
    os.environ["SLURM_CONF"] = str(configuration)
    for index in range(GPUS_PER_NODE):  # Slurm only needs a file for each device
        (folder / f"device{index}").touch()
    devices = f"{folder}/device[0-{GPUS_PER_NODE - 1}]"
    (folder / "gres.conf").write_text(f"NodeName=gpu[1-2] Name=gpu File={devices}\n")
    for name in ("state", *NODES):
        (folder / name).mkdir()


def _wait_for_idle_nodes(folder: Path) -> None:
    for _ in range(60):
        time.sleep(1)
        if set(output_of("sinfo", "--noheader", "--format=%t").split()) == {"idle"}:
            return
    sys.exit(f"Slurm's nodes did not start. The logs are in {folder}.")
