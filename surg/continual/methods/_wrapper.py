"""The base class of methods that wrap MiB or PLOP, and use its losses unchanged."""

from typing import Literal, Self

from pydantic import model_validator
from torch import Tensor

from surg.continual.method import Method, StepContext
from surg.continual.methods.mib import MiB
from surg.continual.methods.plop import PLOP
from surg.models.network import Output, SegmentationModel
from surg.settings import Settings

INNER_METHODS: dict[str, type[Method]] = {"mib": MiB, "plop": PLOP}


class WrapperMethod(Method):
    class Config(Settings):
        loss: Literal["mib", "plop"] = "mib"
        """The method whose loss trains the step."""
        mib: MiB.Config = MiB.Config()
        """MiB's options, if `loss` names it."""
        plop: PLOP.Config = PLOP.Config()
        """PLOP's options, if `loss` names it."""

        @model_validator(mode="after")
        def _reject_unused_options(self) -> Self:
            for name, method in INNER_METHODS.items():
                if name != self.loss and getattr(self, name) != method.Config():
                    raise ValueError(f"'{name}' has no effect unless loss is {name}. Set loss.")
            return self

    version = MiB.version + PLOP.version  # a change to either is a change here

    def __init__(self, config: Config, lesson: StepContext) -> None:
        super().__init__(config, lesson)
        inner_config = getattr(config, config.loss)
        self.inner = INNER_METHODS[config.loss](inner_config, lesson)

    def prepare(self) -> None:
        self.inner.prepare()

    def losses(self, student: Output, teacher: Output | None, labels: Tensor) -> dict[str, Tensor]:
        return self.inner.losses(student, teacher, labels)

    def finish(self) -> SegmentationModel:
        return self.inner.finish()
