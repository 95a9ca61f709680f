"""A setting that is added to a stage leaves the keys of its earlier results alone."""

from typing import Annotated

from pydantic import Field

from surg.engine.stage import BaseStage, Node
from surg.settings import AddedLater, Settings


class OldSchedule(Settings):
    lr: float = 0.1


class NewSchedule(OldSchedule):
    decay: Annotated[float, AddedLater] = Field(1.0, gt=0)


class OldStage(BaseStage):
    version = 1
    key_name = "Train"

    schedule: OldSchedule = OldSchedule()

    def run(self, job):
        raise AssertionError("only its key is needed")


class NewStage(OldStage):
    schedule: NewSchedule = NewSchedule()
    frozen: Annotated[bool, AddedLater] = False


def key_of(stage):
    return Node("train", stage).key({})


def test_at_its_default_an_added_setting_is_not_in_the_key():
    assert key_of(NewStage(frozen=False, schedule={"decay": 1})) == key_of(OldStage())
    assert key_of(NewStage(schedule={"lr": 0.2})) == key_of(OldStage(schedule={"lr": 0.2}))


def test_any_other_value_gives_another_key():
    changes = [{}, {"frozen": True}, {"schedule": {"decay": 0.5}}, {"schedule": {"decay": 0.6}}]
    assert len({key_of(NewStage(**values)) for values in changes}) == len(changes)


def test_the_stored_settings_still_show_it():
    assert Node("train", NewStage()).settings()["schedule"] == {"lr": 0.1, "decay": 1.0}
