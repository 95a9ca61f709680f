"""ILT (Michieli and Zanuttigh 2019): LwF, plus distillation of the backbone's last map."""

import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from surg.continual.methods.lwf import LwF
from surg.models.network import Output


class ILT(LwF):
    class Config(LwF.Config):
        features: float = Field(100.0, ge=0)
        """Weight of the mean squared error between the last backbone maps."""

    config: Config

    def losses(self, student: Output, teacher: Output | None, labels: Tensor) -> dict[str, Tensor]:
        assert teacher is not None
        feature_loss = F.mse_loss(student.stages[-1].float(), teacher.stages[-1].float())
        losses = super().losses(student, teacher, labels)
        return losses | {"features": self.config.features * feature_loss}


METHOD = ILT
