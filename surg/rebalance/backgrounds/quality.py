"""FID, IS and PSNR of a background source, by torchmetrics on a timm classifier."""

import warnings
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from surg.data.readers.pictures import BLANK_RANGE
from surg.data.store.frames import Frames, Pixels, Rows
from surg.errors import UserError
from surg.rebalance.backgrounds.making import Painted, paint_rows
from surg.rebalance.backgrounds.source import Paint
from surg.rebalance.base_frames import Holes, dilate, tissue_holes
from surg.rebalance.memory import across_videos
from surg.training.device import exact_inference

NETWORK_BATCH = 16
LEAST_ERROR = 1 / 12  # that of rounding to 8 bits, which keeps an exact fill's PSNR finite


class FeatureExtractor:
    """A classifier's view of frames, at the size and normalisation that it was trained with."""

    def __init__(self, name: str, weights: Path, device: torch.device) -> None:
        import timm

        try:
            network: Any = timm.create_model(name, checkpoint_path=weights)
        except RuntimeError as error:
            raise UserError(
                f"inpaint.score.weights: {weights} does not hold the weights of '{name}'. "
                "Name their network in inpaint.score.network."
            ) from error
        self._network, self._device = network.to(device).eval(), device

    def features_and_logits(self, images: Pixels) -> tuple[Tensor, Tensor]:
        with exact_inference():
            features, logits = zip(*self._outputs(images), strict=True)
        return torch.cat(features).double().cpu(), torch.cat(logits).double().cpu()

    def _outputs(self, images: Pixels) -> Iterator[tuple[Tensor, Tensor]]:
        network, trained_on = self._network, self._network.pretrained_cfg
        mean, std = (torch.tensor(trained_on[key], device=self._device) for key in ("mean", "std"))
        for batch in torch.from_numpy(images).split(NETWORK_BATCH):
            planes = ((batch.to(self._device) / 255 - mean) / std).permute(0, 3, 1, 2)
            size = trained_on["input_size"][1:]
            maps = network.forward_features(
                F.interpolate(planes, size, mode="bilinear", antialias=True)
            )
            yield network.forward_head(maps, pre_logits=True), network.forward_head(maps)


class _Computed(nn.Identity):
    """Stands in for torchmetrics' network, so that FID and IS share one pass."""

    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.num_features = num_features


def frechet_distance(real: Tensor, made: Tensor) -> float:
    """Between two sets of features, each of at least two rows."""
    from torchmetrics.image.fid import FrechetInceptionDistance

    metric = FrechetInceptionDistance(_Computed(real.shape[1]))
    metric.update(real, real=True)
    metric.update(made, real=False)
    return float(metric.compute())


def inception_score(logits: Tensor) -> float:
    """Over one split: ten splits of a few dozen backgrounds would cap it near 5."""
    from torchmetrics.image.inception import InceptionScore

    with warnings.catch_warnings():  # of its buffer, and of the spread of a single split
        warnings.simplefilter("ignore", UserWarning)
        metric = InceptionScore(_Computed(logits.shape[1]), splits=1)
        metric.update(logits)
        return float(metric.compute()[0])


def hole_psnr(filled: Sequence[Painted]) -> float:
    """In dB, from the mean squared error of all pixels in the holes."""
    from torchmetrics.functional.image import peak_signal_noise_ratio

    true = torch.from_numpy(np.concatenate([one.before[one.holes] for one in filled])).double()
    made = torch.from_numpy(np.concatenate([one.after[one.holes] for one in filled])).double()
    ceiling = 10 * np.log10(255**2 / LEAST_ERROR)
    return float(min(peak_signal_noise_ratio(made, true, data_range=255.0), ceiling))


def reference_rows(frames: Frames, count: int, rng: np.random.Generator) -> Rows:
    """Validation frames of every video. A blank one shows no tissue, and any source fills it."""
    rows = across_videos(frames, frames.rows("val"), rng)
    spans = (np.ptp(frames.images(row)[0], axis=(0, 1)).max() for row in rows[:, None])
    telling = (row for row, span in zip(rows, spans, strict=True) if span > BLANK_RANGE)
    return np.fromiter(islice(telling, count), np.int64)


def fill_tissue_holes(
    paint: Paint, frames: Frames, rows: Rows, margin: float, seed: int
) -> list[Painted]:
    """Hide tissue, whose true pixels are known. Every source gets the same holes."""

    def read(batch: Rows) -> tuple[Pixels, Holes]:
        instruments = dilate(frames.masks(batch) > 0, margin)
        rngs = (np.random.default_rng([seed, row]) for row in batch)
        holes = [tissue_holes(*pair) for pair in zip(instruments, rngs, strict=True)]
        return frames.images(batch), np.stack(holes)

    filled = paint_rows(paint, read, rows, np.random.default_rng(seed))
    if not (with_holes := [one for one in filled if one.holes.any()]):
        raise UserError(
            "No validation frame shows enough tissue to score backgrounds on. "
            "Lower inpaint.margin, or set inpaint.score.enabled=false."
        )
    return with_holes
