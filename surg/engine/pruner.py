"""Early stopping from inside a training: it validates at set points, and stops if it is behind."""

from collections.abc import Sequence
from dataclasses import dataclass, field

# The share of the training after which to validate, and the lowest score that may continue.
# With None, the score is only recorded.
Threshold = tuple[float, float | None]


class PrunedError(Exception):
    """The training is not worth finishing."""


@dataclass
class Pruner:
    thresholds: Sequence[Threshold]
    checks: list[tuple[float, float]] = field(default_factory=list)  # share, score

    def due(self, update: int, updates: int) -> list[Threshold]:
        """Return the thresholds to check after this update. A finished training has none."""
        if update >= updates:
            return []
        return [
            (share, lowest) for share, lowest in self.thresholds if update == round(share * updates)
        ]

    def check(self, update: int, updates: int, score: float) -> None:
        """Record a validation score, and raise PrunedError if it is below a due threshold."""
        for share, lowest in self.due(update, updates):
            self.checks.append((share, score))
            if lowest is not None and score < lowest:
                raise PrunedError(
                    f"{score:.2f} after {share:.0%} of the training, below {lowest:.2f}"
                )
