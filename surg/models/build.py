"""Builds, saves and loads the segmentation model, and adds classes to it.

Backbone and head are separate files, so that results which share a backbone store it once.
"""

import textwrap
from collections.abc import Callable
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from surg.engine.user_code.importer import is_class_id
from surg.errors import UserError
from surg.models.cpu_ops import use_channels_last
from surg.models.lookup import build_decoder, encoder_class
from surg.models.network import Decoder, DecoderSpec, Encoder, EncoderSpec, SegmentationModel
from surg.models.settings import Architecture, check_timm_name
from surg.models.transformers_config import TIMM_PREFIX
from surg.models.user_encoders import new_user_encoder
from surg.models.weights import encoder_weights_file, fetch_pretrained, read_metadata, save_weights
from surg.settings import ExternalInput

BACKBONE_FILE = "backbone.safetensors"
HEAD_FILE = "head.safetensors"
MAX_REASON_LENGTH = 200  # of a library's message within ours


def complete_encoder_spec(architecture: Architecture, size: tuple[int, int]) -> EncoderSpec:
    """Return a spec under which the encoder runs on frames of this size.

    Raises:
        UserError: There is no such encoder, or it gives no feature maps.
    """
    spec = architecture.encoder_spec(size)
    if is_class_id(spec.family):
        return spec
    if spec.family == "timm":
        check_timm_name(spec.name)
    dilate = architecture.decoder == "deeplab" and not architecture.frozen
    try:
        with torch.random.fork_rng([]):  # trying networks out must not change the random state
            completed: EncoderSpec = encoder_class(spec).complete_spec(spec, dilate=dilate)
    except Exception as error:  # a network's own code can raise anything
        raise UserError(
            f"model.backbone: '{architecture.backbone}' gives no feature maps for frames of "
            f"{size[0]}×{size[1]} ({_short_reason(error)}). Choose another encoder."
        ) from error
    return completed


def new_encoder(
    architecture: Architecture, weights: ExternalInput | None, size: tuple[int, int]
) -> Encoder:
    """Build an encoder for frames of this size. It is random if `weights` is None.

    Raises:
        UserError: The weights are damaged, or are not those of this encoder.
    """
    spec = complete_encoder_spec(architecture, size)
    if is_class_id(spec.family):
        return new_user_encoder(spec, weights)
    build: Callable[[EncoderSpec, Path | None], Encoder] = encoder_class(spec)
    if weights is None:
        return build(spec, None)
    weights_file = fetch_pretrained(weights, encoder_weights_file)
    try:
        encoder = build(spec, weights_file)
        if spec.family == "timm" and weights.location != TIMM_PREFIX + spec.name:
            _check_nothing_is_random(encoder, weights_file)
    except Exception as error:  # each file format and each library raises its own types
        raise UserError(
            f"model.weights: the weights in '{weights.location}' do not fit "
            f"'{architecture.backbone}' ({_short_reason(error)}). Give that encoder's own weights, "
            "or set model.weights=random."
        ) from error
    return encoder


@lru_cache(maxsize=16)  # a sweep checks each of its choices
def check_weights_fit(
    architecture: Architecture, weights: ExternalInput | None, size: tuple[int, int]
) -> None:
    """Raise the UserError that building this encoder would, before any stage starts."""
    with torch.random.fork_rng([]):
        new_encoder(architecture, weights, size)


def _check_nothing_is_random(encoder: Encoder, weights_file: Path) -> None:
    """Raise ValueError if building the encoder again, from the same file, gives other weights.

    timm leaves a weight random if the file lacks it, and does not report that to its caller.
    """
    with torch.random.fork_rng([]):
        rebuilt = dict(encoder_class(encoder.spec)(encoder.spec, weights_file).named_parameters())
    missing = [
        name for name, weight in encoder.named_parameters() if not weight.equal(rebuilt[name])
    ]
    if missing:
        raise ValueError(f"{len(missing)} are missing, such as {missing[0]}")


def _short_reason(error: Exception) -> str:
    """Return the start of a library's message, which may list hundreds of weights."""
    return textwrap.shorten(str(error), MAX_REASON_LENGTH, placeholder="…") or type(error).__name__


def add_new_decoder(
    encoder: Encoder, architecture: Architecture, class_count: int, example: Tensor
) -> SegmentationModel:
    """Return a model with a random decoder, which fits the encoder's maps of the example frames."""
    with torch.no_grad():
        maps = encoder.eval()(example)
    frame_width = example.shape[2]
    spec = DecoderSpec(
        name=architecture.decoder,
        in_channels=[feature_map.shape[1] for feature_map in maps],
        strides=[round(frame_width / feature_map.shape[3]) for feature_map in maps],
        channels=architecture.channels,
        class_count=class_count,
        aspp_rates=architecture.aspp_rates,
        dropout=architecture.dropout,
    )
    return SegmentationModel(encoder, build_decoder(spec)).train()


def new_model(
    architecture: Architecture,
    weights: ExternalInput | None,
    class_count: int,
    size: tuple[int, int],
) -> SegmentationModel:
    """Build a model with a random decoder. The encoder is random too if `weights` is None."""
    encoder = new_encoder(architecture, weights, size)
    example = torch.zeros(1, *size, 3, dtype=torch.uint8)
    return add_new_decoder(encoder, architecture, class_count, example)


def grow_classifier(head: Decoder, class_count: int) -> None:
    """Extend the classifier to `class_count` channels. The added rows are random."""
    old = head.classifier
    new = nn.Conv2d(old.in_channels, class_count, 1).to(old.weight.device)
    assert old.bias is not None and new.bias is not None
    with torch.no_grad():
        new.weight[: old.out_channels] = old.weight
        new.bias[: old.out_channels] = old.bias
    head.classifier = new


def save_encoder(path: Path, encoder: Encoder) -> None:
    save_weights(path, encoder.state_dict(), asdict(encoder.spec))


def save_head(path: Path, head: Decoder) -> None:
    save_weights(path, head.state_dict(), head.spec_json())


def save_model(folder: Path, model: SegmentationModel) -> None:
    save_encoder(folder / BACKBONE_FILE, model.backbone)
    save_head(folder / HEAD_FILE, model.head)


def load_encoder(path: Path, device: torch.device) -> Encoder:
    spec = EncoderSpec.from_json(read_metadata(path))
    with torch.random.fork_rng([]):  # loading must not change a stage's random state
        encoder: Encoder = encoder_class(spec)(spec)
    encoder.load_state_dict(load_file(path))
    use_channels_last(encoder)
    return encoder.to(device).eval()


def load_head(path: Path, device: torch.device) -> Decoder:
    spec = DecoderSpec.from_json(read_metadata(path))
    if is_class_id(spec.name):  # it may hold tensors that are not in the file
        with torch.random.fork_rng([]):
            head = build_decoder(spec).to(device)
    else:
        with torch.device("meta"):  # skips random initialisation, which takes longer than loading
            head = build_decoder(spec)
    head.load_state_dict(load_file(path, str(device)), assign=True)
    use_channels_last(head)
    return head.eval()


def load_model(backbone_path: Path, head_path: Path, device: torch.device) -> SegmentationModel:
    encoder = load_encoder(backbone_path, device)
    return SegmentationModel(encoder, load_head(head_path, device)).eval()
