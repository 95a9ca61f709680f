"""The check that each worker makes of its node's access to the driver's files."""

import pickle
import socket
from threading import Timer

import pytest

from surg.engine.sharing_probe import sharing_probe
from surg.errors import UserError


def test_without_storage_a_node_must_see_the_drivers_home(home, tmp_path, monkeypatch):
    with sharing_probe() as probe:
        probe = pickle.loads(pickle.dumps(probe))
        probe.check()
        monkeypatch.setenv("SURG_HOME", str(tmp_path / "other"))
        with pytest.raises(UserError, match="Set SURG_STORAGE") as refusal:
            probe.check()
    assert f"{socket.gethostname()} does not see {home}" in str(refusal.value)
    assert not list(home.glob("probes/*"))


def test_a_node_with_its_own_home_must_see_the_storage(tmp_path, monkeypatch):
    monkeypatch.setenv("SURG_STORAGE", str(tmp_path / "storage"))
    with sharing_probe() as probe:
        monkeypatch.setenv("SURG_HOME", str(tmp_path / "other"))
        probe.check()
        monkeypatch.setenv("SURG_STORAGE", str(tmp_path / "not-mounted"))
        with pytest.raises(UserError, match=f"{socket.gethostname()} cannot read SURG_STORAGE"):
            probe.check()
    assert not list(tmp_path.glob("storage/probes/*"))


def test_a_worker_waits_for_storage_that_is_down_for_a_moment(tmp_path, monkeypatch):
    storage = tmp_path / "storage"
    monkeypatch.setenv("SURG_STORAGE", str(storage))
    with sharing_probe() as probe:
        monkeypatch.setenv("SURG_HOME", str(tmp_path / "other"))
        # A link to too long a name gives an input/output error, and not a missing file.
        outage = tmp_path / "outage"
        outage.symlink_to("x" * 300)
        monkeypatch.setenv("SURG_STORAGE", f"file://{outage}")
        monkeypatch.setattr("surg.engine.sharing_probe.OUTAGE_SECONDS", 0.1)
        with pytest.raises(UserError, match="cannot read SURG_STORAGE"):
            probe.check()

        def end_outage():
            (tmp_path / "link").symlink_to(storage)
            (tmp_path / "link").replace(outage)

        monkeypatch.setattr("surg.engine.sharing_probe.OUTAGE_SECONDS", 30)
        Timer(0.5, end_outage).start()
        probe.check()
