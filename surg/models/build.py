"""Building, growing, saving and loading the segmentation model.

Backbone and head are separate files, so that results which share a backbone store it once.
"""

from pathlib import Path

import torch
from pydantic import Field, PositiveInt
from safetensors.torch import load_file
from torch import nn

from surg.errors import UserError, suggest
from surg.models.deeplab import Backbone, DeepLab, Head
from surg.models.weights import fetch_pretrained, pretrained_source, read_metadata, save_weights
from surg.settings import ExternalInput, Settings

BACKBONE_FILE = "backbone.safetensors"
HEAD_FILE = "head.safetensors"


class Architecture(Settings):
    backbone: str = "resnet18.a1_in1k"
    """A timm convolutional network that supports output stride 16."""
    channels: int = Field(96, ge=4, le=2048)
    """Width of the ASPP and the decoder."""
    aspp_rates: tuple[PositiveInt, ...] = (2, 4, 6)
    """Dilations of the ASPP's branches."""


class DeepLabSettings(Architecture):
    weights: str = "pretrained"
    """`pretrained` (timm's, for the backbone), `random`, or a safetensors file or hub name."""

    def weights_source(self) -> ExternalInput | None:
        if self.weights == "random":
            return None
        if self.weights != "pretrained":
            return pretrained_source(self.weights)
        if "." in self.backbone:  # a tagged name is also its hub name, so timm need not load
            try:
                return pretrained_source(f"timm/{self.backbone}")
            except UserError:
                check_backbone(self.backbone)
                raise
        import timm

        check_backbone(self.backbone)
        published = timm.models.get_pretrained_cfg(self.backbone)
        if published is None or not published.hf_hub_id:
            raise UserError(f"timm has no weights for '{self.backbone}'. Set model.weights.")
        return pretrained_source(published.hf_hub_id)


def check_backbone(name: str) -> None:
    import timm

    if not timm.is_model(name):
        raise UserError(
            f"model.backbone: timm has no network '{name}'. {suggest(name, timm.list_models())}"
        )
    try:
        with torch.device("meta"):
            Backbone(name)
    except (TypeError, RuntimeError, AssertionError, IndexError) as error:
        raise UserError(
            f"model.backbone: '{name}' cannot give four stages at output stride 16 ({error}). "
            "Choose a ResNet, MobileNet, EfficientNet or RegNet."
        ) from error


def new_model(
    architecture: Architecture, weights: ExternalInput | None, class_count: int
) -> DeepLab:
    backbone = Backbone(architecture.backbone, str(fetch_pretrained(weights)) if weights else None)
    fine, *_, coarse = backbone.channels
    rates = list(architecture.aspp_rates)
    return DeepLab(backbone, Head(fine, coarse, architecture.channels, rates, class_count))


def grow_classifier(head: Head, class_count: int) -> None:
    """Old rows stay; new ones start random."""
    old = head.classifier
    assert old.bias is not None
    new = nn.Conv2d(old.in_channels, class_count, 1).to(old.weight.device)
    assert new.bias is not None
    with torch.no_grad():
        new.weight[: old.out_channels] = old.weight
        new.bias[: old.out_channels] = old.bias
    head.classifier = new


def save_head(path: Path, head: Head) -> None:
    save_weights(path, head.state_dict(), head.architecture)


def save_model(folder: Path, model: DeepLab) -> None:
    save_weights(folder / BACKBONE_FILE, model.backbone.state_dict(), model.backbone.name)
    save_head(folder / HEAD_FILE, model.head)


def load_head(path: Path, device: torch.device) -> Head:
    with torch.device("meta"):  # skips the random start, which takes longer than the load
        head = Head(**read_metadata(path))
    head.load_state_dict(load_file(path, str(device)), assign=True)
    return head.to(memory_format=torch.channels_last).eval()


def load_model(backbone_path: Path, head_path: Path, device: torch.device) -> DeepLab:
    with torch.random.fork_rng([]):  # loading must not move a stage's random state
        backbone = Backbone(read_metadata(backbone_path))
    backbone.load_state_dict(load_file(backbone_path))
    return DeepLab(backbone, load_head(head_path, device)).to(device).eval()
