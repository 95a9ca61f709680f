"""Checks rayjob.yaml.

No package ships KubeRay's CRD. So Kubernetes's schemas check the pods, and Ray checks the cluster.
"""

import shlex
from importlib import metadata

import kubernetes_validate
import pytest
import typer
from packaging.version import Version
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)

from surg.cli.sweep import sweep
from tests.cluster.files import assert_no_telemetry, yaml_documents
from tests.support import ROOT

KUBERNETES_VERSION = "1.33"
HOME_FILES, POLICY, JOB = yaml_documents("rayjob.yaml")
CLUSTER = JOB["spec"]["rayClusterSpec"]
PODS = {
    "head": CLUSTER["headGroupSpec"]["template"],
    "submitter": JOB["spec"]["submitterPodTemplate"],
    **{group["groupName"]: group["template"] for group in CLUSTER["workerGroupSpecs"]},
}
CONTAINERS = [CLUSTER["autoscalerOptions"]] + [
    container for pod in PODS.values() for container in pod["spec"]["containers"]
]


def variables_of(container):
    return {variable["name"]: variable["value"] for variable in container["env"]}


def test_the_pods_and_the_plain_resources_match_the_kubernetes_schemas():
    pods = [{"apiVersion": "v1", "kind": "Pod", **pod} for pod in PODS.values()]
    for resource in (HOME_FILES, POLICY, *pods):
        kubernetes_validate.validate(resource, KUBERNETES_VERSION, strict=True)
    misspelt = pods[0] | {"spec": pods[0]["spec"] | {"volume": []}}
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(misspelt, KUBERNETES_VERSION, strict=True)


def test_rays_autoscaler_reads_the_gpu_workers():
    config = _derive_autoscaling_config_from_ray_cr(
        {"metadata": {"name": "surg", "namespace": "default"}, "spec": CLUSTER}
    )
    node_types = config["available_node_types"]
    assert node_types[config["head_node_type"]]["resources"]["CPU"] == 0
    assert node_types["gpu"]["resources"]["GPU"] == 1 < node_types["gpu"]["max_workers"]
    assert Version(CLUSTER["rayVersion"]) == Version(metadata.version("ray"))


def test_the_entrypoint_is_a_sweep_that_a_retry_continues():
    script, *options = shlex.split(JOB["spec"]["entrypoint"])
    assert (ROOT / script).is_file()
    app = typer.Typer()
    app.command()(sweep)
    parsed = typer.main.get_command(app).make_context(script, ["dwf", *options])
    assert parsed.params["name"]
    assert JOB["spec"]["backoffLimit"] > 0


def test_every_container_is_unprivileged_and_sends_no_telemetry():
    for container in CONTAINERS:
        assert_no_telemetry(variables_of(container))
        assert container["securityContext"]["runAsNonRoot"] is True
        assert container["securityContext"]["allowPrivilegeEscalation"] is False


def test_the_head_has_the_file_that_stops_the_cloud_probe():
    [head] = PODS["head"]["spec"]["containers"]
    [volume] = PODS["head"]["spec"]["volumes"]
    [mount] = head["volumeMounts"]
    assert mount["mountPath"] == f"{variables_of(head)['HOME']}/ray_bootstrap_config.yaml"
    assert mount["name"] == volume["name"]
    assert volume["configMap"]["name"] == HOME_FILES["metadata"]["name"]
    assert HOME_FILES["data"][mount["subPath"]] == "{}"


def test_only_its_own_pods_and_the_operator_reach_the_cluster():
    assert CLUSTER["authOptions"] == {"mode": "token"}
    assert CLUSTER["headGroupSpec"]["serviceType"] == "ClusterIP"
    assert not CLUSTER["headGroupSpec"].get("enableIngress")
    our_pods = POLICY["spec"]["podSelector"]
    for pod in PODS.values():
        assert our_pods["matchLabels"].items() <= pod["metadata"]["labels"].items()
        assert not pod["spec"].get("hostNetwork")
    from_our_pods, from_operator = POLICY["spec"]["ingress"]
    assert from_our_pods == {"from": [{"podSelector": our_pods}]}
    assert from_operator["ports"] == [{"port": 8265}]
    assert all(peer["podSelector"]["matchLabels"] for peer in from_operator["from"])
