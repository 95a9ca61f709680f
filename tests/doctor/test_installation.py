import json
import socket

import pytest

from surg.doctor.installation import unmet_requirements

pytestmark = pytest.mark.usefixtures("promoted_home")


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:  # bound, so that it is no one else's, and not listening
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


def problems(cli, status):
    """Run `surg doctor`, and return the checks that found a problem."""
    report = json.loads(cli("doctor", "--json", status=status).out)
    assert report["ok"] == (status == 0)
    return {
        topic: check for topic, check in report["checks"].items() if check["state"] == "problem"
    }


def test_a_healthy_installation_has_no_problem(cli, promoted_home):
    assert problems(cli, 0) == {}
    printed = cli("doctor").out
    assert all(
        word in printed for word in ("torch", "cores", str(promoted_home), "mlflow.db", "cluster")
    )


def test_each_fault_is_named_with_its_fix(cli, closed_port, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    faults = {
        "tracking": ("MLFLOW_TRACKING_URI", f"http://ann:s3cret@127.0.0.1:{closed_port}"),
        "cluster": ("RAY_ADDRESS", f"127.0.0.1:{closed_port}"),
        "shared storage": ("SURG_STORAGE", str(tmp_path / "file/storage")),
        "studies": ("SURG_STUDY_URL", f"postgresql://ann:s3cret@127.0.0.1:{closed_port}/surg"),
    }
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    for variable, value in faults.values():
        monkeypatch.setenv(variable, value)
    found = problems(cli, 1)
    assert found.keys() == faults.keys() and "s3cret" not in json.dumps(found)
    assert all(variable in found[topic]["mend"] for topic, (variable, _) in faults.items())
    error = cli("models", "list", status=2).err
    assert "does not answer" in error and "s3cret" not in error

    monkeypatch.setenv("SURG_HOME", str(tmp_path / "file/home"))
    assert "SURG_HOME" in problems(cli, 1)["storage"]["mend"]
    assert "Fix: Point SURG_HOME" in cli("doctor", status=1).out


def test_missing_and_outdated_packages_are_found():
    requirements = ["numpy>=1", "numpy<1", "not-installed-here", "absent; extra == 'dev'"]
    outdated, missing = unmet_requirements(requirements)
    assert outdated.endswith("not <1") and missing == "not-installed-here is missing"
    assert unmet_requirements(requirements, ["dev"])[-1] == "absent is missing"
