"""The decoders of segmentation-models-pytorch (smp), on any encoder.

They expect a pyramid in which each level has exactly twice the cells per side of the next. So the
encoder's maps are projected to one width, and resized to form such a pyramid.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ..network import FINE_STRIDE, Decoder, DecoderSpec, upsample

REQUIREMENTS = ("segmentation-models-pytorch",)
WIDTH_MULTIPLE = 32  # FPN's group norms have 32 groups


@dataclass(frozen=True)
class Layout:
    """What one of smp's decoders reads."""

    width_options: tuple[str, ...] = ("decoder_channels",)  # the arguments that set its width
    strides: tuple[int | None, ...] = (4, 8, 16, 32)  # of each level; None if it is not read
    # A U-Net doubles the resolution once per level, so it gets no level at stride 2.
    is_unet: bool = False
    has_aspp: bool = False
    min_cells: int = 1  # per side of the coarsest level


LAST_LEVEL_ONLY = (None, None, None, 16)
VARIANTS = {
    "unet": Layout(is_unet=True),
    "unetplusplus": Layout(is_unet=True),
    "manet": Layout(is_unet=True),
    "linknet": Layout(width_options=(), is_unet=True),
    "fpn": Layout(width_options=("decoder_pyramid_channels", "decoder_segmentation_channels")),
    "upernet": Layout(),
    "segformer": Layout(width_options=("decoder_segmentation_channels",)),
    "pan": Layout(strides=(4, 8, 16, 16), min_cells=8),  # it halves that level three times
    "pspnet": Layout(width_options=("psp_out_channels",), strides=LAST_LEVEL_ONLY),
    "deeplabv3": Layout(strides=LAST_LEVEL_ONLY, has_aspp=True),
    "deeplabv3plus": Layout(strides=(4, None, None, 16), has_aspp=True),
}


class SmpDecoder(Decoder):
    def __init__(self, spec: DecoderSpec) -> None:
        super().__init__(spec)
        variant = spec.name.partition(".")[2]
        self._layout = VARIANTS[variant]
        self._sources = _source_maps(spec)
        width = WIDTH_MULTIPLE * math.ceil(spec.channels / WIDTH_MULTIPLE)
        self.projections = nn.ModuleDict(
            {
                str(level): _projection(spec.in_channels[self._sources[level]], width)
                for level, stride in enumerate(self._layout.strides)
                if stride is not None
            }
        )
        model = _create_smp_model(variant, width, spec)
        self.decoder = model.decoder
        self.add_classifier(model.segmentation_head[0].in_channels)

    def features(self, maps: list[Tensor]) -> Tensor:
        layout = self._layout
        fine = maps[0]
        coarsest_stride = layout.strides[-1]
        assert coarsest_stride is not None
        # The pyramid is that of a frame of this size, which its coarsest stride divides.
        frame_size = [
            coarsest_stride * max(layout.min_cells, math.ceil(FINE_STRIDE * side / coarsest_stride))
            for side in fine.shape[2:]
        ]

        def placeholder(stride: int) -> Tensor:
            return fine.new_zeros(fine.shape[0], 0, *(side // stride for side in frame_size))

        pyramid = [placeholder(FINE_STRIDE)] if layout.is_unet else [placeholder(1), placeholder(2)]
        for level, stride in enumerate(layout.strides):
            if stride is None:
                pyramid.append(placeholder(FINE_STRIDE))
                continue
            projected = self.projections[str(level)](maps[self._sources[level]])
            pyramid.append(_resize(projected, [side // stride for side in frame_size]))

        features: Tensor = self.decoder(pyramid)
        if features.shape[3] > frame_size[1] // FINE_STRIDE:
            features = F.avg_pool2d(features, 2)
        return _resize(features, list(fine.shape[2:]))


def _resize(feature_map: Tensor, size: list[int]) -> Tensor:
    return feature_map if list(feature_map.shape[2:]) == size else upsample(feature_map, size)


def _projection(in_channels: int, width: int) -> nn.Module:
    kernel_size = 3 if in_channels == 3 else 1  # the frame itself shows edges only across cells
    return nn.Sequential(
        nn.Conv2d(in_channels, width, kernel_size, padding=kernel_size // 2, bias=False),
        nn.BatchNorm2d(width),
        nn.ReLU(inplace=True),
    )


def _source_maps(spec: DecoderSpec) -> list[int]:
    """Return the index of the encoder's map that each level of the pyramid is made from."""
    last = len(spec.strides) - 1
    second = min(1, last)
    # A plain ViT's last map is at about stride 16, and would lose detail at stride 32 alone.
    is_plain = spec.strides[last] == spec.strides[last - 1]
    third = last if is_plain else max(second, last - 1)
    return [0, second, third, last]


class _EncoderStub(nn.Module):
    """Tells smp the pyramid's channels. It has the attributes of an encoder, but never runs."""

    def __init__(self, out_channels: list[int], depth: int, output_stride: int) -> None:
        super().__init__()
        self.out_channels = out_channels
        self.output_stride = output_stride

    def set_in_channels(self, in_channels: int, pretrained: bool) -> None:
        pass

    def make_dilated(self, output_stride: int) -> None:
        pass


def _create_smp_model(variant: str, width: int, spec: DecoderSpec) -> Any:
    """Build smp's model on a stub, which is registered in the way that smp gives for encoders."""
    import segmentation_models_pytorch as smp  # it is an extra

    layout = VARIANTS[variant]
    level_count = len(layout.strides)
    placeholder_channels = [0] if layout.is_unet else [0, 0]
    channels = [*placeholder_channels, *(width if stride else 0 for stride in layout.strides)]
    encoder_name = f"surg-{variant}-{width}"
    smp.encoders.encoders[encoder_name] = {
        "encoder": _EncoderStub,
        "pretrained_settings": {},
        "params": {"out_channels": channels},
    }
    # A U-Net's last block runs at a finer stride than ours, so it is the narrowest.
    widths = [width] * (level_count - 1) + [width // 2] if layout.is_unet else width
    options: dict[str, Any] = dict.fromkeys(layout.width_options, widths)
    if layout.has_aspp:
        options["decoder_atrous_rates"] = spec.aspp_rates
    return smp.create_model(
        variant,
        encoder_name=encoder_name,
        encoder_weights=None,
        encoder_depth=len(channels) - 1,
        **options,
    )


DECODER = SmpDecoder
