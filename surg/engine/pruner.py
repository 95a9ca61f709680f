"""Early stopping from inside a training: it validates at set points, and asks whether to stop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field


class PrunedError(Exception):
    """The training is not worth finishing."""


@dataclass
class Pruner:
    shares: Sequence[float]  # of the training, after which to validate
    should_stop: Callable[[float, float], bool]  # takes the share and the score
    checks: list[tuple[float, float]] = field(default_factory=list)  # share, score

    def due(self, update: int, updates: int) -> list[float]:
        """Return the shares that this update completes. A finished training has none."""
        if update >= updates:
            return []
        return [share for share in self.shares if update == round(share * updates)]

    def check(self, update: int, updates: int, score: float) -> None:
        """Record a validation score, and raise PrunedError if the training is to stop."""
        for share in self.due(update, updates):
            self.checks.append((share, score))
            if self.should_stop(share, score):
                raise PrunedError(f"{score:.2f} after {share:.0%} of the training")
