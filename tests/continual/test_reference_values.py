"""Values that the official MiB and PLOP code gives in float64, without method weights."""

import math

import pytest
import torch

from surg.continual.losses import (
    distillation,
    one_hot,
    unbiased_cross_entropy,
    unbiased_distillation,
)
from surg.continual.methods.lwf_mc import summed_binary_cross_entropy
from surg.continual.methods.plop import local_pod, scaled_entropy
from surg.continual.pod import PodSettings, differences_of_squares
from surg.training.reductions import masked_mean
from tests.continual.toys import wave

LABELS = torch.tensor([0, 0, 3, 0, 4, 255, 0] * 19)[:128].view(2, 8, 8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_losses_match_the_official_code(dtype):
    logits, taught = wave((2, 5, 8, 8), 0.7).to(dtype), wave((2, 3, 8, 8), 1.3).to(dtype)
    features, before = wave((2, 4, 8, 8), 0.3).to(dtype), wave((2, 4, 8, 8), 1.9).to(dtype)
    valid, differences = LABELS != 255, differences_of_squares([features, logits], [before, taught])
    unbiased = unbiased_cross_entropy(logits, LABELS, 3)
    binary = summed_binary_cross_entropy(logits, one_hot(LABELS, 5))
    ours_and_theirs = {
        "UNCE": (unbiased, 1.110707),
        "UNCE over valid pixels": (unbiased * valid.numel() / valid.sum(), 1.292460),
        "KD": (distillation(logits, taught), 0.567617),
        "UNKD": (unbiased_distillation(logits, taught), 0.600705),
        "BCE": (masked_mean(binary, valid), 4.563718),
        "uncertainty": (scaled_entropy(taught, 5).mean(), 0.139914),
        "Local POD": (PodSettings().pod_loss(local_pod, differences, 2 / 5), 0.220621),
    }
    for name, (ours, theirs) in ours_and_theirs.items():
        assert math.isclose(ours, theirs, abs_tol=1e-5), name
