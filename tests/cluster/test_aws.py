import shlex
import subprocess
from itertools import pairwise

import pytest
from jsonschema import ValidationError
from ray.autoscaler._private.util import prepare_config, validate_config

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


def run_start_command(config, role, folder, settings):
    """Run a node's start command on a `ray` that only records how it was called."""
    write_fake_program(folder, "ray", 'env -0 > ~/environment; echo "$@"')
    (folder / "surg.env").write_text(settings)
    variables = {"HOME": str(folder), "PATH": f"{folder}:/usr/bin:/bin", "RAY_HEAD_IP": "head"}
    words = subprocess.check_output(
        ["bash", "-c", config[f"{role}_start_ray_commands"][-1]],
        env=container_variables(config) | variables,
        text=True,
    )
    return words.split(), read_environment(folder / "environment")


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
    assert_no_telemetry(variables | {"AWS_EC2_METADATA_DISABLED": "true"})
    for role in ("head", "worker"):
        _, variables = run_start_command(
            config, role, tmp_path, "AWS_EC2_METADATA_DISABLED=false\n"
        )
        assert variables["AWS_EC2_METADATA_DISABLED"] == "false"
