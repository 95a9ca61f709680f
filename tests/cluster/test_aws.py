import shlex
import subprocess
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import pytest
from jsonschema import ValidationError
from ray.autoscaler._private.updater import NodeUpdater
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.autoscaler.node_provider import NodeProvider
from ray.autoscaler.tags import TAG_RAY_RUNTIME_CONFIG

from tests.cluster.files import (
    assert_no_telemetry,
    read_environment,
    write_fake_program,
    yaml_documents,
)


@pytest.fixture
def config():
    """Return aws.yaml with Ray's defaults filled in, as `ray up` would see it."""
    return prepare_config(yaml_documents("aws.yaml")[0])


def container_variables(config):
    words = shlex.split(" ".join(config["docker"]["run_options"]))
    return dict(value.split("=", 1) for option, value in pairwise(words) if option == "--env")


class RecordingShell:
    """Takes the place of an SSH connection, and records the commands instead of running them."""

    def __init__(self):
        self.commands = []

    def run(self, command, **_):
        self.commands.append(command)


def launchers_start_command(config, role, home):
    """Return the command with which Ray's launcher would start Ray in a node's container."""
    provider = SimpleNamespace(
        provider_config=None,
        node_tags=lambda _: {TAG_RAY_RUNTIME_CONFIG: "current"},  # so nothing is left to set up
        set_node_tags=lambda *_: None,
        is_terminated=lambda _: False,
    )
    provider.get_command_runner = partial(NodeProvider.get_command_runner, provider)
    updater = NodeUpdater(
        node_id="node",
        provider_config=config["provider"],
        provider=provider,
        auth_config=config["auth"],
        cluster_name=config["cluster_name"],
        file_mounts={},
        initialization_commands=[],
        setup_commands=[],
        ray_start_commands=config[f"{role}_start_ray_commands"],
        runtime_hash="current",
        file_mounts_contents_hash=None,
        is_head_node=role == "head",
        docker_config=config["docker"],
    )
    container = updater.cmd_runner
    container.ssh_command_runner = shell = RecordingShell()
    container.run_init = lambda **_: False
    container.home_dir = str(home)
    with pytest.MonkeyPatch.context() as patch:  # as for a user who has never told Ray anything
        patch.delenv("RAY_USAGE_STATS_ENABLED")
        patch.setenv("RAY_USAGE_STATS_CONFIG_PATH", str(home / "missing.json"))
        updater.do_update()
    words = shlex.split(shell.commands[-1])
    assert words[:2] == ["docker", "exec"]
    return words[words.index(config["docker"]["container_name"]) + 1 :]


def run_start_command(config, role, folder, settings):
    """Run a node's start command on a `ray` that only records how it was called."""
    write_fake_program(folder, "ray", 'env -0 > ~/environment; echo "$@"')
    (folder / "surg.env").write_text(settings)
    (folder / ".bashrc").write_text(f"PATH={folder}:/usr/bin:/bin")  # a login shell resets it
    variables = {"HOME": str(folder), "RAY_HEAD_IP": "head"}
    output = subprocess.check_output(
        launchers_start_command(config, role, folder),
        env=container_variables(config) | variables,
        text=True,
        start_new_session=True,  # the shell is interactive, and would take over the terminal
    )
    return output.splitlines()[-1].split(), read_environment(folder / "environment")


def test_the_config_matches_rays_schema(config):
    validate_config(config)
    with pytest.raises(ValidationError):
        validate_config(config | {"idle_timeout": 5})


def test_the_nodes_match_the_ec2_api(config):
    from botocore.loaders import Loader
    from botocore.model import ServiceModel
    from botocore.validate import validate_parameters

    api = ServiceModel(Loader().load_service_model("ec2", "service-2"))
    for node_type in config["available_node_types"].values():
        request = node_type["node_config"] | {"MinCount": 1, "MaxCount": 1}
        request["SubnetId"] = request.pop("SubnetIds")[0]  # Ray picks one
        validate_parameters(request, api.operation_model("RunInstances").input_shape)
        assert request["InstanceType"] in api.shape_for("InstanceType").enum


def test_gpu_nodes_scale_from_zero_and_install_nothing(config):
    gpu = config["available_node_types"]["gpu"]
    assert gpu["resources"]["GPU"] and gpu["min_workers"] == 0 < gpu["max_workers"]
    assert config["head_setup_commands"] == config["worker_setup_commands"] == []


def test_nothing_is_exposed_to_the_internet(config, tmp_path):
    assert config["auth_mode"] == "token"
    assert config["provider"]["use_internal_ips"] is True
    assert config["provider"]["cache_stopped_nodes"] is False
    for name, node_type in config["available_node_types"].items():
        node = node_type["node_config"]
        assert node["SecurityGroupIds"] and node["SubnetIds"]
        assert node["MetadataOptions"]["HttpTokens"] == "required"
        assert all(disk["Ebs"]["Encrypted"] for disk in node["BlockDeviceMappings"])
        assert ("IamInstanceProfile" in node) == (name == config["head_node_type"])
    assert "--dashboard-host=127.0.0.1" in run_start_command(config, "head", tmp_path, "")[0]


def test_workers_send_no_telemetry_and_get_the_settings_verbatim(config, tmp_path):
    storage = "s3://surg?scheme=http&endpoint_override=store:8333"
    words, variables = run_start_command(
        config, "worker", tmp_path, f"# A note\n\nSURG_STORAGE={storage}"
    )
    assert words == ["start", "--address=head:6379"]
    assert variables["SURG_STORAGE"] == storage
    assert_no_telemetry(variables)


def test_the_autoscaler_may_use_the_heads_role_and_surg_only_if_enabled(config, tmp_path):
    _, variables = run_start_command(config, "head", tmp_path, "")
    assert "AWS_EC2_METADATA_DISABLED" not in variables
    for role in ("head", "worker"):
        _, variables = run_start_command(
            config, role, tmp_path, "AWS_EC2_METADATA_DISABLED=false\n"
        )
        assert variables["AWS_EC2_METADATA_DISABLED"] == "false"


def test_the_launcher_cannot_turn_usage_statistics_on(config, tmp_path):
    _, variables = run_start_command(config, "head", tmp_path, "")
    assert_no_telemetry(variables | {"AWS_EC2_METADATA_DISABLED": "true"})


@pytest.mark.parametrize("role", ["head", "worker"])
def test_only_the_user_limits_a_nodes_threads(config, tmp_path, role):
    _, variables = run_start_command(config, role, tmp_path, "")
    assert "OMP_NUM_THREADS" not in variables
    _, variables = run_start_command(config, role, tmp_path, "OMP_NUM_THREADS=3")
    assert variables["OMP_NUM_THREADS"] == "3"
