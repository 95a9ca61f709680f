"""Any timm network as an encoder: convolutional, hierarchical such as Swin, or a plain ViT."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..cpu_ops import use_onednn_linear_layers
from ..network import IMAGENET_MEAN, IMAGENET_STD, Encoder, EncoderSpec, upsample

MAX_STAGES = 4
DILATED_OPTIONS = {"output_stride": 16, "out_indices": [1, 2, 3, 4]}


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
        *preferred, last_resort = _candidate_options(spec, dilate=dilate)
        for options in preferred:
            try:
                return cls._checked(replace(spec, options=options))
            except (TypeError, ValueError, RuntimeError, AssertionError, IndexError):
                continue  # timm has no way to ask what a network supports
        return cls._checked(replace(spec, options=last_resort))

    @classmethod
    def _checked(cls, spec: EncoderSpec) -> EncoderSpec:
        with torch.device("meta"):
            cls(spec).eval()(torch.zeros(1, *spec.size, 3))
        return spec


def _candidate_options(spec: EncoderSpec, *, dilate: bool) -> list[dict[str, Any]]:
    """Return the options that may suit this network, best first."""
    import timm

    with torch.device("meta"):
        classifier: Any = timm.create_model(spec.name)
        extractor: Any = timm.create_model(spec.name, features_only=True)
    strides = [stage["reduction"] for stage in extractor.feature_info.info]
    count = len(strides)

    stages: dict[str, Any]
    if len(set(strides)) == 1:  # a plain ViT
        earlier_block = max(0, count * 3 // 4 - 1)
        stages = {"blocks": sorted({earlier_block, count - 1})}
    else:
        stages = {"out_indices": list(range(count))[-MAX_STAGES:]}

    whole_patches = [strides[-1] * max(1, round(side / strides[-1])) for side in spec.size]
    pretraining_size = list(classifier.pretrained_cfg["input_size"][1:])
    candidates = []
    if dilate and "blocks" not in stages:
        candidates += [DILATED_OPTIONS, stages | {"output_stride": 16}]
    if classifier.pretrained_cfg.get("fixed_input_size") or "blocks" in stages:
        candidates.append(stages | {"resize": whole_patches, "img_size": whole_patches})
    else:
        candidates.append(stages)
    candidates.append(stages | {"resize": whole_patches})
    candidates.append(stages | {"resize": pretraining_size})
    return candidates


ENCODER = TimmEncoder
