"""A trial's comparison with the baseline, and the sentences in which summaries state it."""

import math
from dataclasses import asdict
from typing import Any, Literal, Self

from surg.metrics.verdict import CONFIDENCE, MIN_VIDEOS, Verdict, VerdictLabel
from surg.settings import Settings

NEGLIGIBLE_GAIN = 0.5  # in points; an interval within this of zero means practically equal
ADVISED_FOLDS = 5  # with fewer, a verdict finds a true gain much less often


class Comparison(Settings):
    """A trial against the baseline (trial 0), on one metric and split.

    Sweep records store it, so its fields keep their names.
    """

    metric: str
    split: Literal["validation", "test"] = "validation"
    trial: int | None = None  # the promoted trial, or the best one other than the baseline
    scored_gain: float | None = None  # its score minus the baseline's, luck included
    published_leads: bool = False  # whether the baseline has the best score
    verdict: Verdict | None = None
    obstacle: str = ""  # why there is no verdict, as a sentence
    reruns: Literal["seeds", "folds"] = "seeds"
    retrained: str | None = None  # the first seeded stage that the two do not share
    confirm: int = 3  # a K for which `--confirm K` reruns this trial
    trial_count: int = 1  # among how many trials these videos selected it
    out_of_fold: bool = False  # whether the videos are the train and validation ones, by folds

    def with_verdict(self, verdict: Verdict) -> Self:
        return self.model_copy(update={"verdict": verdict})

    def without_verdict(self, reason: str) -> Self:
        return self.model_copy(update={"obstacle": reason})

    @property
    def needs_more_seeds(self) -> bool:
        """Whether the two were trained separately, each on one seed.

        A lucky training run helps on every video, so no test over videos can reveal it.
        """
        return bool(self.retrained and self.verdict and self.verdict.runs == 1)

    @property
    def word(self) -> VerdictLabel:
        return self.verdict.word if self.verdict and not self.needs_more_seeds else "cannot tell"

    @property
    def is_practically_equal(self) -> bool:
        """Whether the interval includes zero, and no gain or loss that would matter."""
        verdict = self.verdict
        if verdict is None or verdict.low is None or verdict.high is None or self.needs_more_seeds:
            return False
        return -NEGLIGIBLE_GAIN <= verdict.low <= 0 <= verdict.high <= NEGLIGIBLE_GAIN

    @property
    def video_kind(self) -> str:
        return "out-of-fold" if self.out_of_fold else self.split

    @property
    def headline(self) -> str:
        """The conclusion, without figures."""
        trial = "a trial" if self.trial is None else f"trial {self.trial}"
        prefix = "The baseline has the best score. " if self.published_leads else ""
        if self.is_practically_equal:
            return f"{prefix}{trial.capitalize()} and the baseline are practically equal."
        if self.word == "cannot tell":
            return f"{prefix}Cannot tell whether {trial} beats the baseline."
        return f"{prefix}{trial.capitalize()} is {self.word} than the baseline."

    @property
    def detail(self) -> str:
        """The gain and its interval, or why there is none."""
        verdict = self.verdict
        if verdict is None:
            return self.obstacle
        noun = "video" if verdict.videos == 1 else "videos"
        videos = f"{verdict.videos} {self.video_kind} {noun}"
        scored_gain = format_signed(self.scored_gain or 0)
        if verdict.low is None or verdict.high is None:
            return (
                f"Its gain in {self.metric} is {scored_gain}, but that rests on {videos}, and a "
                f"verdict needs at least {MIN_VIDEOS}.{self._advice_on_videos()}"
            )
        if verdict.low == verdict.high == 0:
            return f"The two have the same {self.metric} on each of the {videos}."
        sample = f"{videos} and {verdict.runs} {self.reruns}" if verdict.runs > 1 else videos
        bounds = f"{format_signed(verdict.low)} to {format_signed(verdict.high)}"
        interval = f"{CONFIDENCE:.0%} interval {bounds}"
        gain = f"{format_signed(verdict.gain)} ({interval}, over {sample})"
        caveat = self._seed_caveat(verdict)
        if self.trial_count == 1:
            return f"Its gain in {self.metric} is {gain}.{caveat}"
        return (
            f"Its gain in {self.metric} is {scored_gain} as scored. Allowing for the luck of being "
            f"the best of {self.trial_count} trials, it gains {gain}.{caveat}"
        )

    def _advice_on_videos(self) -> str:
        if self.split == "test" or self.out_of_fold:
            return ""
        return (
            f" To score the train videos too, run the sweep with --folds {ADVISED_FOLDS} under "
            "another --name."
        )

    def _seed_caveat(self, verdict: Verdict) -> str:
        if self.needs_more_seeds:
            then = ", then promote again" if self.split == "test" else ""
            return (
                f" The two were trained separately from {self.retrained} on, each on one seed, and "
                "the interval leaves out that luck. To settle it, run the sweep's command again "
                f"with --confirm {self.confirm}{then}."
            )
        if verdict.runs == 1 and self.word != "cannot tell":
            return " Both come from one training; --confirm tries others."
        return ""

    @property
    def text(self) -> str:
        return f"{self.headline} {self.detail}"

    def as_json(self) -> dict[str, Any]:
        """Return the `verdict` object of `--json` output."""
        figures = asdict(self.verdict) if self.verdict else dict.fromkeys(Verdict.__annotations__)
        return figures | {
            "word": self.word,
            "metric": self.metric,
            "split": self.split,
            "trial": self.trial,
            "scored_gain": self.scored_gain,
            "retrained": self.retrained,
            "text": self.text,
        }


def format_signed(points: float) -> str:
    """Format a gain with its sign and two decimals, or up to four if it would look like zero."""
    decimals = 2
    if points:
        first_digit = -math.floor(math.log10(abs(points)))
        decimals = min(max(first_digit, 2), 4)
    return f"{points:+.{decimals}f}"
