import pytest

from surg.execution.task import TimeLimit
from surg.execution.time_limit import SpeedCheck, TooSlowError


@pytest.mark.parametrize(
    ("is_shared", "seconds", "stops_at"),
    [(False, 370, None), (False, 290, 3), (True, 190, None), (True, 140, 3)],
)
def test_a_trial_stops_as_soon_as_its_speed_shows_that_it_cannot_finish(
    monkeypatch, is_shared, seconds, stops_at
):
    """The stage takes 100 s. It runs three times or, if shared, before 50 s of folds."""
    now = 0
    monkeypatch.setattr("surg.execution.time_limit.time.monotonic", lambda: now)
    check = SpeedCheck(TimeLimit(seconds=seconds, rounds=3, fold_seconds=50))
    check.start_stage(is_shared=is_shared)
    stopped_at = None
    try:
        for now in range(101):
            check.check("train", 10 * now, 1000)
    except TooSlowError:
        stopped_at = now
    assert stopped_at == stops_at
