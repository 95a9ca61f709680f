"""Builds, saves and loads the segmentation model, and adds classes to it.

Backbone and head are separate files, so that results which share a backbone store it once.
"""

from pathlib import Path

import torch
from pydantic import Field, PositiveInt
from safetensors.torch import load_file
from torch import nn

from surg.errors import UserError, suggest
from surg.models.cpu_ops import use_channels_last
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
        """Return the backbone's initial weights, or None if they are random."""
        if self.weights == "random":
            return None
        if self.weights != "pretrained":
            return pretrained_source(self.weights)
        if "." in self.backbone:  # a tagged name is also its hub name, which saves importing timm
            try:
                return pretrained_source(f"timm/{self.backbone}")
            except UserError:
                check_backbone(self.backbone)  # a misspelt name gets the clearer message
                raise
        import timm

        check_backbone(self.backbone)
        config = timm.models.get_pretrained_cfg(self.backbone)
        if config is None or not config.hf_hub_id:
            raise UserError(f"timm has no weights for '{self.backbone}'. Set model.weights.")
        return pretrained_source(config.hf_hub_id)


def check_backbone(name: str) -> None:
    """Raise UserError if timm cannot build this network as a backbone."""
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
    """Build a model with a random head. The backbone is random too if `weights` is None."""
    weights_file = str(fetch_pretrained(weights)) if weights else None
    backbone = Backbone(architecture.backbone, weights_file)
    head = Head(
        fine=backbone.channels[0],
        coarse=backbone.channels[-1],
        channels=architecture.channels,
        rates=list(architecture.aspp_rates),
        class_count=class_count,
    )
    return DeepLab(backbone, head)


def grow_classifier(head: Head, class_count: int) -> None:
    """Extend the classifier to `class_count` channels. The added rows are random."""
    old = head.classifier
    new = nn.Conv2d(old.in_channels, class_count, 1).to(old.weight.device)
    assert old.bias is not None and new.bias is not None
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
    with torch.device("meta"):  # skips random initialisation, which takes longer than loading
        head = Head(**read_metadata(path))
    head.load_state_dict(load_file(path, str(device)), assign=True)
    use_channels_last(head)
    return head.eval()


def load_model(backbone_path: Path, head_path: Path, device: torch.device) -> DeepLab:
    with torch.random.fork_rng([]):  # loading must not change a stage's random state
        backbone = Backbone(read_metadata(backbone_path))
    backbone.load_state_dict(load_file(backbone_path))
    head = load_head(head_path, device)
    return DeepLab(backbone, head).to(device).eval()
