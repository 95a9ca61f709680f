"""Runs the main job, and prints its results as JSON. Arguments: FRAME OUT [--in-namespace].

In a network namespace that has only loopback, the kernel counts every attempt to reach another
address. Outside one, the script uses free ports and looks only at the processes that it started.
"""

import fcntl
import json
import os
import re
import socket
import struct
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from surg.execution.local import free_port
from tests.support import TINY_OPTIONS, command, environment, surg, surg_json

SIOCSIFFLAGS = 0x8914  # the ioctl that sets a network interface's flags
IFF_UP = 1
DEFAULT_AGENT_PORT = 52365


def count_outbound_attempts():
    """Return the kernel's count of packets that had no route out of this namespace."""
    names, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    count = int(values[names.index("OutNoRoutes")])
    with suppress(FileNotFoundError):  # no IPv6
        words = Path("/proc/net/snmp6").read_text().split()
        count += int(words[words.index("Ip6OutNoRoutes") + 1])
    return count


def connections_of(*pids):
    """Return the sockets of these processes and of their descendants."""
    processes = set(pids)
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            processes.update(child.pid for child in psutil.Process(pid).children(recursive=True))
    return [
        connection for connection in psutil.net_connections("inet") if connection.pid in processes
    ]


def listening_ports(pid):
    connections = connections_of(pid)
    return {connection.laddr.port for connection in connections if connection.status == "LISTEN"}


def exposed_sockets(connections):
    """Describe the sockets that are bound to an address other than loopback."""
    found = set()
    for connection in connections:
        address = ip_address(connection.laddr.ip)
        if not (getattr(address, "ipv4_mapped", None) or address).is_loopback:
            found.add(f"{connection.laddr} of process {connection.pid}")
    return found


def check_detectors_work():
    """Check that a packet without a route and an exposed socket are noticed. Bring loopback up."""
    with socket.socket() as probe:
        assert probe.connect_ex(("127.0.0.1", 9)) != 0  # loopback is still down, so has no route
        assert count_outbound_attempts() > 0
        fcntl.ioctl(probe, SIOCSIFFLAGS, struct.pack("16sH14x", b"lo", IFF_UP))
    with socket.create_server(("", 0)):
        assert exposed_sockets(psutil.net_connections("inet"))
        assert exposed_sockets(connections_of(os.getpid()))


@contextmanager
def decoy_clusters():
    """Imitate other Ray clusters on this machine, which must not get or block our job.

    Only for a namespace: elsewhere they would take a fixed port, and mislead other people's Ray.
    """
    addresses = [f"--gcs-address=127.0.0.1:{port}" for port in range(1, 100)]
    words = ["raylet", "-c", "read line", *addresses]
    with (
        subprocess.Popen(words, executable="sh", stdin=subprocess.PIPE),
        socket.create_server(("127.0.0.1", DEFAULT_AGENT_PORT)),
    ):
        yield


def fetch_experiment_from_ui():
    """Start `surg ui`, and ask it for the sweep's experiment."""
    words = ["surg", "ui", "--port", str(free_port(0))]
    with subprocess.Popen(words, env=environment(), stdout=subprocess.PIPE, text=True) as server:
        try:
            address = re.search(r"http://\S+", server.stdout.readline()).group()
            url = f"{address}/api/2.0/mlflow/experiments/get-by-name?experiment_name=dwf"
            for _ in range(600):
                # Someone else may take the port first, so ask only once our server listens on it.
                ports = listening_ports(server.pid)
                if urlsplit(address).port in ports:
                    with suppress(OSError):
                        return json.load(urllib.request.urlopen(url))
                time.sleep(0.2)
            raise TimeoutError("The UI did not answer.")
        finally:
            server.terminate()


def run_job(frame, out, in_namespace):
    """Run the main job, and return its results."""
    listeners = set()
    our_pids = [os.getpid()]

    def watch():
        while True:
            # Outside a namespace, the machine's other sockets are other people's.
            sockets = psutil.net_connections("inet") if in_namespace else connections_of(*our_pids)
            listeners.update(exposed_sockets(sockets))
            time.sleep(0.5)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    results = {}
    options = [*TINY_OPTIONS, "--name", "dwf", "--trials"]
    head = surg_json("cluster", "up")
    our_pids.append(head["pid"])  # it outlives its parent, so it is no descendant of ours
    try:
        try:
            urllib.request.urlopen(f"{head['jobs_url']}/api/jobs/")
        except urllib.error.HTTPError as error:
            results["without_token"] = error.code
        processes = psutil.Process(head["pid"]).children(recursive=True)
        job = ["ray", "job", "submit", "--address", head["jobs_url"], "--"]
        results["job"] = command(*job, "sweeps/dwf_search.py", *options, 4).stdout
    finally:
        surg("cluster", "down")
    results["survivors"] = [p.pid for p in processes if p.is_running() and p.status() != "zombie"]
    results["sweep"] = surg_json("sweep", "dwf", *options, 6)
    results["experiment"] = fetch_experiment_from_ui()
    results["promoted"] = surg_json("promote", "dwf")
    surg("predict", "models:/dwf@champion", frame, "--out", out)
    assert watcher.is_alive()
    return results | {"listeners": sorted(listeners)}


def run_job_in_namespace(frame, out):
    """Run the job beside decoy clusters, and count its attempts to leave the machine."""
    check_detectors_work()
    before = count_outbound_attempts()
    with decoy_clusters():
        results = run_job(frame, out, in_namespace=True)
    return results | {"attempts": count_outbound_attempts() - before}


if __name__ == "__main__":
    frame, out, *flags = sys.argv[1:]
    if "--in-namespace" in flags:
        print(json.dumps(run_job_in_namespace(frame, out)))
    else:
        print(json.dumps(run_job(frame, out, in_namespace=False)))
