"""Training gives the committed loss curves, unless a stage's version says that it changed."""

import pytest

from tests.loss_curves import record
from tests.loss_curves.record import CASES, COMMAND


@pytest.fixture(scope="module", autouse=True)
def home(tmp_path_factory):
    """One home for all cases, since they share a dataset."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SURG_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="module")
def recorder(home, tmp_path_factory):
    return record.Recorder(tmp_path_factory.mktemp("cache"))


@pytest.mark.parametrize("case", CASES)
def test_training_gives_the_committed_curves(recorder, case):
    committed = record.read_curves(case)
    if not committed:
        pytest.fail(f"{case} has no committed loss curves. Run `{COMMAND}`.", pytrace=False)
    recorded = recorder.record(case)
    if message := record.unversioned_change(case, committed, recorded):
        pytest.fail(message, pytrace=False)
    if not record.same_versions(committed, recorded):
        pytest.fail(f"{case}: a stage or its version changed. Run `{COMMAND}`.", pytrace=False)


def test_every_committed_file_has_a_case():
    committed = {path.stem for path in record.CURVES_FOLDER.glob("*.json")}
    assert committed <= set(CASES), "Restore these cases, or delete their files."


def test_regenerating_a_changed_curve_needs_a_new_version(recorder, tmp_path, monkeypatch):
    monkeypatch.setattr(record, "CURVES_FOLDER", tmp_path)
    case = "method-mib"
    older = recorder.record(case)
    older["incremental-2"]["curves"]["loss"][-1] *= 1.02
    record.write_curves(case, older)
    written = record.read_curves(case)

    (refusal,) = record.regenerate(recorder, [case])
    assert "the curves of incremental-2 changed, but no version did" in refusal
    assert record.read_curves(case) == written

    older["incremental-2"]["versions"] = "incremental-2 0"
    record.write_curves(case, older)
    assert record.regenerate(recorder, [case]) == []
    assert record.same_versions(record.read_curves(case), recorder.record(case))
