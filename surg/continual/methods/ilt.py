"""ILT (Michieli and Zanuttigh 2019): LwF, and the backbone's last map stays near the teacher's."""

import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from surg.continual.methods.lwf import LwF
from surg.models.deeplab import Output


class ILT(LwF):
    class Config(LwF.Config):
        features: float = Field(100.0, ge=0)
        """Weight of the mean squared error between the last backbone maps."""

    config: Config

    def losses(self, student: Output, teacher: Output | None, labels: Tensor) -> dict[str, Tensor]:
        assert teacher is not None
        drift = F.mse_loss(student.stages[-1].float(), teacher.stages[-1].float())
        return super().losses(student, teacher, labels) | {"features": self.config.features * drift}


METHOD = ILT
