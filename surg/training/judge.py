"""Cooperative pruning: a training checks itself against bars, and stops if it falls below one."""

from collections.abc import Sequence
from dataclasses import dataclass, field


class PrunedError(Exception):
    """The training is not worth finishing."""


@dataclass
class Judge:
    # The share of the training after which to validate, and the lowest score that may go on.
    bars: Sequence[tuple[float, float | None]]
    checks: list[tuple[float, float]] = field(default_factory=list)  # share, score

    def due(self, update: int, updates: int) -> list[tuple[float, float | None]]:
        """A finished training is never pruned: its result is already paid for."""
        return [bar for bar in self.bars if update == round(bar[0] * updates) < updates]

    def hear(self, update: int, updates: int, score: float) -> None:
        for share, lowest in self.due(update, updates):
            self.checks.append((share, score))
            if lowest is not None and score < lowest:
                raise PrunedError(
                    f"{score:.2f} after {share:.0%} of the training, below {lowest:.2f}"
                )
