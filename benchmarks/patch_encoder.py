"""An encoder whose maps have the shape of DINOv2-S's, and cost almost nothing."""

from torch import nn

from surg.models.network import Encoder


class PatchEncoder(Encoder):
    def __init__(self, spec):
        super().__init__(spec)
        self.embed = nn.Sequential(nn.AvgPool2d(14), nn.Conv2d(3, 2 * 384, 1))

    def extract(self, pixels):
        return list(self.embed(pixels).chunk(2, dim=1))
