"""Compares losses with the official MiB and PLOP code's values, in float64 and unweighted."""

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
    logits, teacher_logits = wave((2, 5, 8, 8), 0.7).to(dtype), wave((2, 3, 8, 8), 1.3).to(dtype)
    features, teacher_features = (
        wave((2, 4, 8, 8), 0.3).to(dtype),
        wave((2, 4, 8, 8), 1.9).to(dtype),
    )
    valid, differences = (
        LABELS != 255,
        differences_of_squares([features, logits], [teacher_features, teacher_logits]),
    )
    unbiased = unbiased_cross_entropy(logits, LABELS, 3)
    binary = summed_binary_cross_entropy(logits, one_hot(LABELS, 5))
    cases = {
        "UNCE": (unbiased, 1.110707),
        "UNCE over valid pixels": (unbiased * valid.numel() / valid.sum(), 1.292460),
        "KD": (distillation(logits, teacher_logits), 0.567617),
        "UNKD": (unbiased_distillation(logits, teacher_logits), 0.600705),
        "BCE": (masked_mean(binary, valid), 4.563718),
        "uncertainty": (scaled_entropy(teacher_logits, 5).mean(), 0.139914),
        "Local POD": (PodSettings().pod_loss(local_pod, differences, 2 / 5), 0.220621),
    }
    for name, (actual, expected) in cases.items():
        assert math.isclose(actual, expected, abs_tol=1e-5), name
