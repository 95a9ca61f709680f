"""Which sweeps are timed, and how many trials each arm runs. A slow arm needs few."""

import yaml

from benchmarks.inputs import rosis_input, surgcss_input
from benchmarks.sweep_speed import INTERFACES, Contest
from surg.home import state_folder

INPUTS = {"dwf": surgcss_input, "cdl": surgcss_input, "blend": surgcss_input, "prompt": rosis_input}
# Retraining on features from batches of another size rounds differently.
EXACT, RETRAINED = 0.01, 1.0


def _our_trial_counts(given, small, large):
    """Return the trials per interface. Large inputs use one, since only their start differs."""
    return dict.fromkeys(INTERFACES, small) if given.scale == 1 else {INTERFACES[0]: large}


def dwf(given):
    count, by_hand = (100, 100) if given.scale == 1 else (20, 4)
    peers = {"stages alone": count, "by hand": by_hand, "stock": 3}
    return Contest(
        space="dwf",
        data=given.data,
        settings=given.settings,
        last_shared="rebalance",
        tolerance=EXACT,
        trials=dict.fromkeys(INTERFACES, count) | peers,
    )


def cdl(given):
    by_hand = 6 if given.scale == 1 else 2
    return Contest(
        space="cdl",
        data=given.data,
        settings=given.settings,
        last_shared="blend",
        tolerance=RETRAINED,
        trials=_our_trial_counts(given, 6, 3) | {"by hand": by_hand, "stock": 2},
    )


def blend(given):
    """Time the recipe's blended set, a smaller and a larger one, and another blend number."""
    samples = given.settings["blend.samples"]
    sets = [(samples, 1), (samples // 2, 1), (2 * samples, 1), (samples, 2)]
    listed = [{"blend.samples": count, "blend.number": number} for count, number in sets]
    space = state_folder("spaces") / "blend.yaml"
    space.write_text(yaml.safe_dump({"baseline": listed[0], "configurations": listed[1:]}))
    return Contest(
        space=str(space),
        data=given.data,
        settings={key: value for key, value in given.settings.items() if key != "blend.samples"},
        last_shared="inpaint",
        tolerance=RETRAINED,
        trials=dict.fromkeys([INTERFACES[0], "by hand"], len(sets)),
    )


def prompt(given):
    return Contest(
        space="prompt",
        data=given.data,
        settings=given.settings,
        last_shared="predict-location",
        tolerance=EXACT,
        trials=_our_trial_counts(given, 30, 30) | {"by hand": 6 if given.scale == 1 else 3},
    )
