"""The main job, in a network namespace that has loopback and nothing else.

The kernel counts every attempt to reach an address that it has no route to. Prints what it saw.
"""

import fcntl
import json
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

import psutil

from tests.support import TINY_OPTIONS, command, environment, surg, surg_json

SET_INTERFACE_FLAGS, UP = 0x8914, 1
USUAL_AGENT_PORT = 52365


def attempts_to_leave():
    names, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    count = int(values[names.index("OutNoRoutes")])
    with suppress(FileNotFoundError):  # no IPv6
        words = Path("/proc/net/snmp6").read_text().split()
        count += int(words[words.index("Ip6OutNoRoutes") + 1])
    return count


def exposed():
    found = set()
    for connection in psutil.net_connections("inet"):
        address = ip_address(connection.laddr.ip)
        if not (getattr(address, "ipv4_mapped", None) or address).is_loopback:
            found.add(f"{connection.laddr} of process {connection.pid}")
    return found


def check_the_instruments():
    with socket.socket() as probe:
        assert probe.connect_ex(("127.0.0.1", 9)) != 0  # loopback is still down, so has no route
        assert attempts_to_leave() > 0
        fcntl.ioctl(probe, SET_INTERFACE_FLAGS, struct.pack("16sH14x", b"lo", UP))
    with socket.create_server(("", 0)):
        assert exposed()


@contextmanager
def other_rays():
    """What Ray takes for other clusters on this machine. None may get or hinder our job."""
    addresses = [f"--gcs-address=127.0.0.1:{port}" for port in range(1, 100)]
    words = ["raylet", "-c", "read line", *addresses]
    with (
        subprocess.Popen(words, executable="sh", stdin=subprocess.PIPE),
        socket.create_server(("127.0.0.1", USUAL_AGENT_PORT)),
    ):
        yield


def browse():
    with subprocess.Popen(["surg", "ui"], env=environment(), stdout=subprocess.DEVNULL) as server:
        try:
            for _ in range(600):
                with suppress(OSError):
                    url = "http://127.0.0.1:5000/api/2.0/mlflow/experiments/get-by-name"
                    return json.load(urllib.request.urlopen(f"{url}?experiment_name=dwf"))
                time.sleep(0.2)
            raise TimeoutError("The UI did not answer.")
        finally:
            server.terminate()


def main(frame, out):
    before, listeners = attempts_to_leave(), set()

    def watch():
        while True:
            listeners.update(exposed())
            time.sleep(0.5)

    threading.Thread(target=watch, daemon=True).start()
    seen = {}
    options = [*TINY_OPTIONS, "--name", "dwf", "--trials"]
    head = surg_json("cluster", "up")
    try:
        try:
            urllib.request.urlopen(f"{head['jobs_url']}/api/jobs/")
        except urllib.error.HTTPError as refusal:
            seen["without_token"] = refusal.code
        family = psutil.Process(head["pid"]).children(recursive=True)
        job = ["ray", "job", "submit", "--address", head["jobs_url"], "--"]
        seen["job"] = command(*job, "sweeps/dwf_search.py", *options, 4).stdout
    finally:
        surg("cluster", "down")
    seen["survivors"] = [p.pid for p in family if p.is_running() and p.status() != "zombie"]
    seen["sweep"] = surg_json("sweep", "dwf", *options, 6)
    seen["experiment"] = browse()
    seen["promoted"] = surg_json("promote", "dwf")
    surg("predict", "models:/dwf@champion", frame, "--out", out)
    seen |= {"attempts": attempts_to_leave() - before, "listeners": sorted(listeners)}
    print(json.dumps(seen))


if __name__ == "__main__":
    check_the_instruments()
    with other_rays():
        main(*sys.argv[1:])
