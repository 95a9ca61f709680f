"""Any timm network as an encoder: convolutional, hierarchical such as Swin, or a plain ViT."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..cpu_ops import use_onednn_linear_layers
from ..network import IMAGENET_MEAN, IMAGENET_STD, Encoder, EncoderSpec, upsample
from .probing import choose_maps, first_working_spec, nearest_multiple

REQUIREMENTS = ("timm",)
DILATED_STRIDE = 16
# Release 0.1.0 built every network with these, and without resizing the frames.
DILATED_OPTIONS = {"output_stride": DILATED_STRIDE, "out_indices": [1, 2, 3, 4]}


class TimmEncoder(Encoder):
    """A timm feature extractor.

    Its options are timm's `out_indices`, `output_stride` and `img_size`; `resize`, the size that
    frames must have; and, for a plain ViT, the `blocks` whose normalised outputs are the maps.
    """

    def __init__(self, spec: EncoderSpec, weights_file: Path | None = None) -> None:
        import timm  # takes seconds, and a decoder on stored features does not need it

        super().__init__(spec)
        options = dict(spec.options or {})
        self._resize = options.pop("resize", None)
        options["pretrained"] = weights_file is not None
        options["pretrained_cfg_overlay"] = {
            "file": weights_file and str(weights_file),
            "custom_load": False,
        }
        network: Any
        self._blocks = options.pop("blocks", None)
        if self._blocks:
            network = timm.create_model(spec.name, num_classes=0, **options)
            network.prune_intermediate_layers(self._blocks, prune_norm=False)
        else:
            network = timm.create_model(spec.name, features_only=True, **options)
        config = network.pretrained_cfg
        self.network = network
        self._channels_last = getattr(network, "output_fmt", None) == "NHWC"
        self.set_normalisation(config.get("mean", IMAGENET_MEAN), config.get("std", IMAGENET_STD))
        use_onednn_linear_layers(self)

    def extract(self, pixels: Tensor) -> list[Tensor]:
        if self._resize and list(pixels.shape[2:]) != self._resize:
            pixels = upsample(pixels, self._resize)
        if self._blocks:
            return self.network.forward_intermediates(
                pixels, indices=self._blocks, norm=True, intermediates_only=True
            )
        maps: list[Tensor] = self.network(pixels)
        if self._channels_last:
            return [feature_map.permute(0, 3, 1, 2) for feature_map in maps]
        return maps

    @classmethod
    def complete_spec(cls, spec: EncoderSpec, *, dilate: bool) -> EncoderSpec:
        """Return the spec with the first options under which the network runs at its size.

        `dilate` asks for output stride 16, where the network supports it. If no options work,
        this raises the network's last error.
        """
        return first_working_spec(cls, spec, _candidate_options(spec, dilate=dilate))


def _candidate_options(spec: EncoderSpec, *, dilate: bool) -> Iterator[dict[str, Any]]:
    """Yield the options that may suit this network, best first."""
    import timm

    if dilate:
        yield DILATED_OPTIONS
    with torch.device("meta"):
        extractor: Any = timm.create_model(spec.name, features_only=True)
    strides = [stage["reduction"] for stage in extractor.feature_info.info]
    indices = choose_maps(strides)
    is_plain = len(set(strides)) == 1
    selections = [{"out_indices": indices}]
    if is_plain:
        selections.insert(0, {"blocks": indices})

    config = extractor.pretrained_cfg
    size = nearest_multiple(spec.size, strides[-1])
    if dilate and not is_plain and not config.get("fixed_input_size"):
        dilated_size = nearest_multiple(spec.size, DILATED_STRIDE)
        yield {"out_indices": indices, "output_stride": DILATED_STRIDE, "resize": dilated_size}
    needs_size = is_plain or config.get("fixed_input_size")
    can_set_size = needs_size and _weights_adapt_to(spec.name, size)
    for selection in selections:
        if can_set_size:
            yield selection | {"resize": size, "img_size": size}
        yield selection | {"resize": size}
    for selection in selections:
        yield selection | {"resize": list(config["input_size"][1:])}


def _weights_adapt_to(name: str, size: list[int]) -> bool:
    """Return whether timm can resize the network's weights for this size. A Mixer's it cannot."""
    import timm

    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        source = {"state_dict": timm.create_model(name).state_dict(), "custom_load": False}
        try:
            timm.create_model(name, img_size=size, pretrained=True, pretrained_cfg_overlay=source)
        except Exception as error:  # any other failure may be due to the meta device
            return "size mismatch" not in str(error)
    return True


ENCODER = TimmEncoder
