"""Ray clusters of several nodes, on loopback."""

import json
import os
import shutil
import time
from contextlib import closing, contextmanager, suppress
from unittest.mock import patch

import psutil
import pytest

from surg.execution.cluster import LEAN_TUNE_AND_TRAIN, connected
from surg.execution.local import (
    LOCAL_HEAD,
    NO_DASHBOARD,
    OBJECT_STORE_BYTES,
    LocalHead,
    create_token_if_missing,
    free_port,
    quiet_environment,
)
from tests import standin
from tests.support import command

LOGICAL_GPUS = {"RAY_preload_python_modules": "surg.execution.preload,tests.execution.logical_gpus"}
NOTICE_SECONDS = 6


class TwoNodes:
    """A head and a second node, with one core and a home of its own each."""

    def __init__(self, folder):
        os.environ.update(LOCAL_HEAD | LEAN_TUNE_AND_TRAIN)
        from ray.cluster_utils import Cluster

        create_token_if_missing()
        self._folder = folder
        self._cluster = Cluster()
        self.homes = []
        with patch.dict(os.environ, quiet_environment(NO_DASHBOARD)):
            self._add(include_dashboard=False)
        self.address = self._cluster.address
        self._second = self._add()

    def _add(self, **options):
        self.homes.append(self._folder / f"node-{len(self.homes)}")
        variables = {"SURG_HOME": str(self.homes[-1])}
        # Ray numbers its sockets and logs up to TMP_MAX, which is only 20.
        with patch("tempfile.TMP_MAX", 10_000):
            return self._cluster.add_node(num_cpus=1, env_vars=variables, **options)

    def _raylet(self, node):
        return psutil.Process(node.all_processes["raylet"][0].process.pid)

    def processes(self):
        raylets = map(self._raylet, self._cluster.list_all_nodes())
        return [process for raylet in raylets for process in raylet.children(recursive=True)]

    def replace_node(self, how):
        """End the second node and delete its files. Then add an empty node.

        Args:
            how: "lost" kills it at once. "SIGTERM" and "drained" give it some seconds' notice, as
                Slurm, Kubernetes and spot instances do.
        """
        raylet = self._raylet(self._second)
        processes = [raylet, *raylet.children(recursive=True)]
        if how == "SIGTERM":
            raylet.terminate()
        elif how == "drained":
            options = [f"--address={self.address}", f"--node-id={self._second.node_id}"]
            options += ["--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=spot"]
            command("ray", "drain-node", *options, f"--deadline-remaining-seconds={NOTICE_SECONDS}")
        if how != "lost":
            time.sleep(NOTICE_SECONDS)
        with suppress(psutil.NoSuchProcess):
            processes += raylet.children(recursive=True)
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._cluster.remove_node(self._second, allow_graceful=False)
        shutil.rmtree(self.homes[-1], ignore_errors=True)
        self._second = self._add()

    def close(self):
        self._cluster.shutdown()


def autoscaling_head(folder, node_resources, max_nodes, idle_seconds):
    """Start a head without cores, and Ray's own autoscaler, whose nodes are local processes.

    This is the set-up of `ray.cluster_utils.AutoscalingCluster`, which cannot be used: it first
    stops every Ray on the machine.
    """
    port = free_port(0)
    head_id = "f" * 51 + "0" * 5  # the provider expects this id, and this name for its type
    head_type = "ray.head.default"
    resources = node_resources | {"object_store_memory": OBJECT_STORE_BYTES}
    config = {
        "cluster_name": "test",
        "max_workers": max_nodes,
        "idle_timeout_minutes": idle_seconds / 60,
        "provider": {
            "type": "external",
            "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
            "gcs_address": f"127.0.0.1:{port}",
            "launch_multiple": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "head_node_type": head_type,
        "available_node_types": {
            head_type: {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "worker": {"resources": resources, "node_config": {}, "max_workers": max_nodes},
        },
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        "setup_commands": [],
        "head_setup_commands": [],
        "worker_setup_commands": [],
    }
    (folder / "autoscaler.json").write_text(json.dumps(config))
    variables = LOGICAL_GPUS | {
        "RAY_FAKE_CLUSTER": "1",
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        # `ray up` sets these three.
        "RAY_enable_autoscaler_v2": "1",
        "RAY_CLOUD_INSTANCE_ID": head_id,
        "RAY_NODE_TYPE_NAME": head_type,
    }
    options = [f"--autoscaling-config={folder / 'autoscaler.json'}"]
    options += ["--num-cpus=0", "--num-gpus=0", "--labels=test=true"]  # not the local head's label
    return LocalHead(NO_DASHBOARD, *options, port=port, variables=variables)


@contextmanager
def connected_head(folder, start_head):
    """Start a head that knows the stand-in pipeline, and connect this process to it."""
    with pytest.MonkeyPatch.context() as patcher:
        patcher.setenv("SURG_HOME", str(folder / "home"))
        patcher.setenv("PYTHONPATH", standin.install(folder))
        patcher.syspath_prepend(folder)
        with closing(start_head()) as head:
            head.wait_until_started()
            patcher.setenv("RAY_ADDRESS", head.address)
            with connected():
                yield head
