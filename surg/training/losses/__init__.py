"""Segmentation losses, and sums of them such as `cross_entropy+0.5*dice`.

Each module here is one loss: its name is the loss's, and its `LOSS` is the class.
"""

import pkgutil
import re
from importlib import import_module

from torch import Tensor, nn

from surg.engine.user_code.files import find_user_class
from surg.engine.user_code.importer import is_class_id
from surg.errors import UserError, suggest

WEIGHTED_TERM = re.compile(r"(?:(?P<weight>\d*\.?\d+(?:e-\d+)?)\s*\*\s*)?(?P<name>.*)")


class Loss(nn.Module):
    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return a scalar.

        `logits` are batch × channels × height × width. `labels` are batch × height × width, and
        hold channel numbers, or 255 for a pixel to ignore.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `forward`")


def loss_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__)]


def find_loss(name: str) -> type[Loss]:
    if is_class_id(name):
        return find_user_class(name, Loss)
    if name not in loss_names():
        raise UserError(f"'{name}' is not a loss. {suggest(name, loss_names())}")
    loss: type[Loss] = import_module(f"{__name__}.{name}").LOSS
    return loss


def loss_weights(expression: str) -> dict[str, float]:
    """Return the weight of each term of a sum of losses, by name."""
    weights: dict[str, float] = {}
    for term in expression.split("+"):
        match = WEIGHTED_TERM.match(term.strip())
        assert match  # every part of the pattern is optional
        name = match["name"]
        weights[name] = weights.get(name, 0.0) + float(match["weight"] or 1)
    return weights
