"""Finds out which of a network's maps to use, and under which options it runs.

Neither timm nor transformers can be asked what a network supports, so it is run on the meta device.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..network import FINE_STRIDE, Encoder, EncoderSpec

MAX_STAGES = 4


def choose_maps(strides: Sequence[int]) -> list[int]:
    """Return the indices of the maps to use, given the stride of each of the network's maps.

    A plain ViT gives the block at three quarters of its depth, and the last one. Any other network
    gives the last map at each of its four coarsest strides.
    """
    count = len(strides)
    if len(set(strides)) == 1:
        earlier_block = max(0, count * 3 // 4 - 1)
        return sorted({earlier_block, count - 1})
    last_at_stride = {stride: index for index, stride in enumerate(strides)}
    coarse_enough = [index for stride, index in last_at_stride.items() if stride >= FINE_STRIDE]
    return coarse_enough[-MAX_STAGES:]


def nearest_multiple(size: Sequence[int], stride: int) -> list[int]:
    """Return the nearest size that the stride divides.

    At any other size, a network crops or pads the frame, and its maps are offset from the labels.
    """
    return [stride * max(1, round(side / stride)) for side in size]


def first_working_spec(
    encoder_class: type[Encoder], spec: EncoderSpec, candidates: Iterable[dict[str, Any]]
) -> EncoderSpec:
    """Return the spec with the first options under which it runs, or raise the last error."""
    last_error: Exception = ValueError("it has no intermediate outputs")
    for options in candidates:
        candidate = replace(spec, options=options)
        try:
            with torch.device("meta"):
                encoder_class(candidate).eval()(torch.zeros(1, *spec.size, 3))
        except Exception as error:  # a network's own code can raise anything
            last_error = error
        else:
            return candidate
    raise last_error
