"""Scores a background source by FID, IS and PSNR, with torchmetrics and a timm classifier."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from surg.data.readers.pictures import BLANK_RANGE
from surg.data.store.frames import Frames, Pixels, Rows
from surg.errors import UserError, suggest
from surg.models.weights import pretrained_source
from surg.rebalance.backgrounds.painting import PaintedFrame, paint_rows
from surg.rebalance.backgrounds.source import Paint
from surg.rebalance.base_frames import Holes, dilate, random_tissue_holes
from surg.rebalance.memory import shuffle_across_videos
from surg.settings import ExternalInput
from surg.training.device import float32_inference

BATCH_SIZE = 16
# The mean squared error of rounding to 8 bits. It keeps the PSNR of an exact fill finite.
MIN_SQUARED_ERROR = 1 / 12


def find_classifier_weights(network: str, weights: str | None) -> ExternalInput:
    """Return the source of a timm network's weights: `weights` if given, or else timm's own.

    Raises:
        UserError: The network is unknown, or its weights cannot be found.
    """
    import timm

    if not timm.is_model(network):
        raise UserError(
            f"inpaint.score.network: timm has no network '{network}'. "
            + suggest(network, timm.list_models(pretrained=True))
        )
    try:
        config = timm.models.get_pretrained_cfg(network)
    except RuntimeError as error:
        architecture = network.partition(".")[0]
        raise UserError(
            f"inpaint.score.network: '{network}' has an unknown tag. "
            + suggest(network, timm.list_pretrained(f"{architecture}.*"))
        ) from error
    location = weights or (config.hf_hub_id if config else None)
    if not location:
        raise UserError(f"timm has no weights for '{network}'. Set inpaint.score.weights.")
    try:
        return pretrained_source(location)
    except UserError as error:
        raise UserError(f"inpaint.score.weights: {error}") from error


class FeatureExtractor:
    """Runs a timm classifier on frames, at the size and normalisation that it was trained with."""

    def __init__(self, name: str, weights: Path, device: torch.device) -> None:
        import timm

        try:
            network: Any = timm.create_model(name, checkpoint_path=weights)
        except RuntimeError as error:
            raise UserError(
                f"inpaint.score.weights: {weights} does not hold the weights of '{name}'. "
                "Name their network in inpaint.score.network."
            ) from error
        self._network = network.to(device).eval()
        self._device = device

    def features_and_logits(self, images: Pixels) -> tuple[Tensor, Tensor]:
        """Return the pooled features and the logits, each with a row per image."""
        features, logits = [], []
        with float32_inference():
            for batch in torch.from_numpy(images).split(BATCH_SIZE):
                feature_maps = self._network.forward_features(self._preprocess(batch))
                features.append(self._network.forward_head(feature_maps, pre_logits=True))
                logits.append(self._network.forward_head(feature_maps))
        return torch.cat(features).double().cpu(), torch.cat(logits).double().cpu()

    def _preprocess(self, images: Tensor) -> Tensor:
        config = self._network.pretrained_cfg
        mean = torch.tensor(config["mean"], device=self._device)
        std = torch.tensor(config["std"], device=self._device)
        normalized = (images.to(self._device) / 255 - mean) / std
        channels_first = normalized.permute(0, 3, 1, 2)
        size = config["input_size"][1:]
        return F.interpolate(channels_first, size, mode="bilinear", antialias=True)


@dataclass(frozen=True, kw_only=True)
class BackgroundScores:
    fid: float
    inception_score: float
    psnr: float
    reference_count: int  # how many real frames FID compared with
    filled: list[PaintedFrame]  # the frames on which PSNR was measured


def score_backgrounds(
    backgrounds: Pixels,
    paint: Paint,
    extractor: FeatureExtractor,
    frames: Frames,
    *,
    max_frames: int,
    margin: float,
    seed: int,
) -> BackgroundScores:
    """Compute FID and IS of the backgrounds, and the PSNR of the painter that made them.

    Up to `max_frames` validation frames are FID's reference, and get the holes for PSNR.
    """
    rows = reference_rows(frames, max_frames, np.random.default_rng(seed))
    if min(len(rows), len(backgrounds)) < 2:
        raise UserError(
            "FID needs at least two validation frames and two backgrounds, and there are "
            f"{len(rows)} and {len(backgrounds)}. Set inpaint.score.enabled=false."
        )
    real_features, _ = extractor.features_and_logits(frames.images(rows))
    generated_features, logits = extractor.features_and_logits(backgrounds)
    filled = fill_tissue_holes(paint, frames, rows, margin, seed)
    return BackgroundScores(
        fid=frechet_distance(real_features, generated_features),
        inception_score=inception_score(logits),
        psnr=hole_psnr(filled),
        reference_count=len(rows),
        filled=filled,
    )


class _PrecomputedFeatures(nn.Identity):
    """Replaces torchmetrics' own network, so that FID and IS share one forward pass."""

    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.num_features = num_features


def frechet_distance(real: Tensor, generated: Tensor) -> float:
    """Return the FID between two sets of features (images × features), each of two rows or more."""
    from torchmetrics.image.fid import FrechetInceptionDistance

    metric = FrechetInceptionDistance(_PrecomputedFeatures(real.shape[1]))
    metric.update(real, real=True)
    metric.update(generated, real=False)
    return float(metric.compute())


def inception_score(logits: Tensor) -> float:
    """Return the Inception Score over one split.

    The usual ten splits of a few dozen backgrounds would cap it near 5.
    """
    from torchmetrics.image.inception import InceptionScore

    # torchmetrics warns about its buffer's size, and about the deviation of a single split.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        metric = InceptionScore(_PrecomputedFeatures(logits.shape[1]), splits=1)
        metric.update(logits)
        return float(metric.compute()[0])


def hole_psnr(filled: Sequence[PaintedFrame]) -> float:
    """Return the PSNR in dB, from the mean squared error over the pixels of all holes."""
    from torchmetrics.functional.image import peak_signal_noise_ratio

    true = np.concatenate([frame.before[frame.holes] for frame in filled])
    painted = np.concatenate([frame.after[frame.holes] for frame in filled])
    psnr = peak_signal_noise_ratio(
        torch.from_numpy(painted).double(), torch.from_numpy(true).double(), data_range=255.0
    )
    max_psnr = 10 * np.log10(255**2 / MIN_SQUARED_ERROR)
    return min(float(psnr), float(max_psnr))


def reference_rows(frames: Frames, count: int, rng: np.random.Generator) -> Rows:
    """Choose up to `count` validation frames, spread over the videos.

    Blank frames are skipped: they show no tissue, and any source fills them perfectly.
    """

    def has_content(row: int) -> bool:
        image = frames.images(np.array([row]))[0]
        return bool(np.ptp(image, axis=(0, 1)).max() > BLANK_RANGE)

    rows = shuffle_across_videos(frames, frames.rows("val"), rng)
    with_content = (row for row in rows.tolist() if has_content(row))
    return np.fromiter(islice(with_content, count), np.int64)


def fill_tissue_holes(
    paint: Paint, frames: Frames, rows: Rows, margin: float, seed: int
) -> list[PaintedFrame]:
    """Cut random holes into tissue, where the true pixels are known, and paint them.

    The holes depend only on the seed and the frame, so every source gets the same ones.
    """

    def read(batch: Rows) -> tuple[Pixels, Holes]:
        instruments = dilate(frames.masks(batch) > 0, margin)
        holes = [
            random_tissue_holes(mask, np.random.default_rng([seed, row]))
            for mask, row in zip(instruments, batch, strict=True)
        ]
        return frames.images(batch), np.stack(holes)

    painted = paint_rows(paint, read, rows, np.random.default_rng(seed))
    filled = [frame for frame in painted if frame.holes.any()]
    if not filled:
        raise UserError(
            "No validation frame shows enough tissue to score backgrounds on. "
            "Lower inpaint.margin, or set inpaint.score.enabled=false."
        )
    return filled
