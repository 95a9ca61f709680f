"""Scores computed from stored per-video counts equal those of a direct evaluation."""

import numpy as np
import pytest

from surg.data.store.run_length import RunLengthMask
from surg.metrics.accumulator import MetricAccumulator
from surg.metrics.confusion import iou_metrics
from surg.metrics.counts import VideoCounts, ratio_score

NAMES = ["background", "hook", "a/b", "never true", "never seen"]
VIDEOS = np.array([2, 5, 9])


def accumulate(videos):
    accumulator = MetricAccumulator(NAMES, VIDEOS)
    for video in videos:
        rng = np.random.default_rng(video)
        for _ in range(3):
            truth = rng.integers(0, video // 5 + 2, (6, 8), np.uint8)
            predicted = rng.integers(0, 4, (6, 8), np.uint8)
            accumulator.add(video, RunLengthMask.of(truth), RunLengthMask.of(predicted))
    return accumulator


@pytest.fixture
def counts():
    accumulator = accumulate(VIDEOS)
    tables = {
        "videos": accumulator.videos,
        "confusion": accumulator.confusion,
        "terms": accumulator.terms,
    }
    return VideoCounts.unpack(VideoCounts.of(tables, NAMES, (1,), (2, 3, 4)).pack())


@pytest.mark.parametrize("chosen", [[0, 1, 2], [0], [1, 2]])
def test_a_subset_of_videos_scores_the_same_as_evaluating_only_them(counts, chosen):
    direct = accumulate(VIDEOS[chosen])
    expected = direct.frame_metrics() | iou_metrics(direct.confusion.sum(0), NAMES, (1,), (2, 3, 4))
    assert len(expected) > 15
    for metric, value in expected.items():
        assert ratio_score(counts.ratios(metric)[chosen].sum(0)) == pytest.approx(value), metric
    assert np.isnan(ratio_score(counts.ratios("iou/never true").sum(0)))


@pytest.mark.parametrize(
    "metric", ["miou_before_fusion", "iou/clip", "oracle/mc_iou", "existence_recall", "mc_iou/hook"]
)
def test_other_metrics_have_no_ratios(counts, metric):
    assert counts.ratios(metric) is None


def test_added_videos_get_rows_of_zeros(counts):
    padded = counts.reindex([1, 2, 5, 7, 9]).ratios("miou")
    assert (padded[[1, 2, 4]] == counts.ratios("miou")).all()
    assert not padded[[0, 3]].any()
