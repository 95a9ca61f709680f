"""Checks the Dockerfile and the compose file, without a Docker engine."""

import json
import re
import shlex
import subprocess
from importlib import resources

import jsonschema
import pytest
from packaging.requirements import Requirement

from surg import __version__
from tests.cluster.files import CLUSTER, assert_no_telemetry, yaml_documents
from tests.support import ROOT, command, environment

[COMPOSE] = yaml_documents("compose.yaml")
SERVICES = COMPOSE["services"]


def instructions(kind):
    """Return the arguments of each Dockerfile instruction of this kind, such as RUN."""
    text = (CLUSTER / "Dockerfile").read_text().replace("\\\n", "")
    return re.findall(rf"^{kind} (.*)", text, re.MULTILINE)


def test_the_dockerfile_passes_hadolint():
    command("hadolint", "--failure-threshold=style", CLUSTER / "Dockerfile")


def test_the_image_sends_no_telemetry_and_requires_a_token(tmp_path):
    variables = dict(word.split("=", 1) for word in shlex.split(" ".join(instructions("ENV"))))
    assert_no_telemetry(variables)
    assert variables["RAY_AUTH_MODE"] == "token"
    assert int(instructions("USER")[-1]) > 0  # Kubernetes can tell only a number from root
    command("sh", "-c", instructions("RUN")[-1], HOME=tmp_path)
    assert (tmp_path / "ray_bootstrap_config.yaml").read_text() == "{}\n"


def test_the_image_installs_pinned_dependencies_and_surg_from_its_source(tmp_path):
    [step] = [run for run in instructions("RUN") if "tomllib" in run]
    list_command, install_command = step.split("> requirements.txt")
    listed = subprocess.check_output(
        list_command, shell=True, cwd=ROOT, env=environment(), text=True
    )
    names = {Requirement(line).name for line in listed.splitlines()}
    assert {"torch", "ray", "psycopg", "boto3", "diffusers", "onnx"} <= names
    assert "surg" not in names
    assert "--constraint constraints.txt" in install_command
    assert "pip install --no-cache-dir --no-deps ." in instructions("RUN")


def test_the_build_context_holds_what_is_copied_and_nothing_else():
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    rules = [line for line in lines if not line.startswith("#")]
    copied = {source for line in instructions("COPY") for source in line.split()[:-1]}
    assert rules[0] == "*"
    assert {rule[1:] for rule in rules if rule.startswith("!")} == copied
    assert all((ROOT / source).exists() for source in copied)


def test_the_image_has_the_projects_python():
    version = (ROOT / ".python-version").read_text().strip()
    [base_image] = instructions("FROM")
    assert base_image.startswith(f"python:{version}-")


def test_every_file_names_the_image_of_this_version():
    for name in ("Dockerfile", "aws.yaml", "rayjob.yaml", "compose.yaml"):
        assert set(re.findall(r"\bsurg:(\d[\d.]*)", (CLUSTER / name).read_text())) == {__version__}


def test_the_compose_file_matches_the_specification():
    vendored = resources.files("check_jsonschema") / "builtin_schemas" / "vendor"
    schema = json.loads((vendored / "compose-spec.json").read_text())
    jsonschema.validate(COMPOSE, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"services": {"s3": SERVICES["s3"] | {"port": []}}}, schema)


def test_ports_open_on_loopback_by_default():
    ports = [port for service in SERVICES.values() for port in service.get("ports", [])]
    assert len(ports) == 3
    assert all(port.startswith("${BIND_ADDRESS:-127.0.0.1}:") for port in ports)
    assert not any("network_mode" in service for service in SERVICES.values())


def test_every_server_needs_a_password_that_has_no_default():
    for service, name in [
        ("postgres", "POSTGRES_PASSWORD"),
        ("s3", "AWS_SECRET_ACCESS_KEY"),
        ("mlflow", "MLFLOW_AUTH_ADMIN_PASSWORD"),
        ("mlflow", "MLFLOW_FLASK_SERVER_SECRET_KEY"),
    ]:
        assert re.fullmatch(r"\$\{\w+:\?.+\}", SERVICES[service]["environment"][name])
    assert "--app-name=basic-auth" in SERVICES["mlflow"]["command"]
    assert "-ip.bind=127.0.0.1" in SERVICES["s3"]["command"]
    arguments = [word for service in SERVICES.values() for word in service.get("command", [])]
    assert not any("$" in word for word in arguments), "any user can read a command line"


def test_the_services_send_no_telemetry():
    assert "-master.telemetry=false" in SERVICES["s3"]["command"]
    for name in ("mlflow", "bucket"):
        assert_no_telemetry(SERVICES[name]["environment"])
        assert SERVICES[name]["pull_policy"] == "never"
