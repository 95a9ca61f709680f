"""A verdict with what it is about, and the plain words that every summary gives for it."""

import math
from dataclasses import asdict
from typing import Any, Literal, Self

from surg.metrics.verdict import CONFIDENCE, FEWEST_VIDEOS, Verdict, VerdictLabel
from surg.settings import Settings


class Comparison(Settings):
    metric: str
    split: Literal["validation", "test"] = "validation"
    trial: int | None = None  # the best trial but the published setting
    scored_gain: float | None = None  # its score minus the published setting's, luck included
    published_leads: bool = False
    verdict: Verdict | None = None
    obstacle: str = ""  # why there is no verdict, as a sentence
    reruns: Literal["seeds", "folds"] = "seeds"
    retrained: str | None = None  # the first seeded stage that the two do not share
    confirm: int = 3  # a K for `--confirm` that takes the trial in

    def with_verdict(self, verdict: Verdict) -> Self:
        return self.model_copy(update={"verdict": verdict})

    def without_verdict(self, obstacle: str) -> Self:
        return self.model_copy(update={"obstacle": obstacle})

    @property
    def lacks_seeds(self) -> bool:
        """A lucky training helps on every video, so no choice of videos can reveal it."""
        return bool(self.retrained and self.verdict and self.verdict.runs == 1)

    @property
    def word(self) -> VerdictLabel:
        return self.verdict.word if self.verdict and not self.lacks_seeds else "cannot tell"

    @property
    def headline(self) -> str:
        who = "a trial" if self.trial is None else f"trial {self.trial}"
        lead = "The published setting has the best score. " * self.published_leads
        if self.word == "cannot tell":
            return f"{lead}Cannot tell whether {who} beats the published setting."
        return f"{lead}{who.capitalize()} is {self.word} than the published setting."

    @property
    def detail(self) -> str:
        if (verdict := self.verdict) is None:
            return self.obstacle
        videos = f"{verdict.videos} {self.split} video{'s' * (verdict.videos != 1)}"
        if verdict.low is None or verdict.high is None:
            return (
                f"Its gain in {self.metric} is {signed(self.scored_gain or 0)}, but that rests on "
                f"{videos}, and a verdict needs at least {FEWEST_VIDEOS}."
            )
        if verdict.low == verdict.high == 0:
            return f"The two have the same {self.metric} on each of the {videos}."
        over = videos + f" and {verdict.runs} {self.reruns}" * (verdict.runs > 1)
        gain = (
            f"{signed(verdict.gain)} ({CONFIDENCE:.0%} interval {signed(verdict.low)} to "
            f"{signed(verdict.high)}, over {over})"
        )
        caveat = ""
        if self.lacks_seeds:
            caveat = (
                f" The two were trained apart from {self.retrained} on, each on one seed, and the "
                "interval leaves out that luck. To settle it, run the sweep's command again with "
                f"--confirm {self.confirm}{', then promote again' * (self.split == 'test')}."
            )
        elif verdict.runs == 1 and self.word != "cannot tell":
            caveat = " Both come from one training; --confirm tries others."
        if self.split == "test":
            return f"Its gain in {self.metric} is {gain}.{caveat}"
        return (
            f"Its gain in {self.metric} is {signed(self.scored_gain or 0)} as scored. On videos "
            f"that had no part in the pick, the best trial gains {gain}.{caveat}"
        )

    def as_json(self) -> dict[str, Any]:
        figures = asdict(self.verdict) if self.verdict else dict.fromkeys(Verdict.__annotations__)
        return figures | {
            "word": self.word,
            "metric": self.metric,
            "split": self.split,
            "trial": self.trial,
            "scored_gain": self.scored_gain,
            "retrained": self.retrained,
            "text": f"{self.headline} {self.detail}",
        }


def signed(points: float) -> str:
    """Two decimals, or up to four, so that a small bound shows its side of zero."""
    decimals = min(max(-math.floor(math.log10(abs(points))), 2), 4) if points else 2
    return f"{points:+.{decimals}f}"
