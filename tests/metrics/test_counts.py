import numpy as np
import pytest

from surg.data.run_length import RunLengthMask
from surg.metrics.confusion import iou_metrics
from surg.metrics.counts import VideoCounts, ratio_score
from surg.metrics.tally import MetricAccumulator

NAMES = ["background", "hook", "a/b", "never true", "never seen"]
VIDEOS = np.array([2, 5, 9])


def tally_of(videos):
    tally = MetricAccumulator(NAMES, VIDEOS)
    for video in videos:
        rng = np.random.default_rng(video)
        for _ in range(3):
            truth, predicted = (
                rng.integers(0, top, (6, 8), np.uint8) for top in (video // 5 + 2, 4)
            )
            tally.add(video, RunLengthMask.of(truth), RunLengthMask.of(predicted))
    return tally


@pytest.fixture
def counts():
    tally = tally_of(VIDEOS)
    counted = {"videos": tally.videos, "confusion": tally.confusion, "terms": tally.terms}
    return VideoCounts.unpack(VideoCounts.of(counted, NAMES, (1,), (2, 3, 4)).pack())


@pytest.mark.parametrize("chosen", [[0, 1, 2], [0], [1, 2]])
def test_any_choice_of_videos_scores_as_a_new_pass_over_them_would(counts, chosen):
    again = tally_of(VIDEOS[chosen])
    expected = again.frame_metrics() | iou_metrics(again.confusion.sum(0), NAMES, (1,), (2, 3, 4))
    assert len(expected) > 15
    for metric, value in expected.items():
        assert ratio_score(counts.ratios(metric)[chosen].sum(0)) == pytest.approx(value), metric
    assert np.isnan(ratio_score(counts.ratios("iou/never true").sum(0)))


@pytest.mark.parametrize(
    "metric", ["miou_before_fusion", "iou/clip", "oracle/mc_iou", "existence_recall", "mc_iou/hook"]
)
def test_other_metrics_have_no_ratios(counts, metric):
    assert counts.ratios(metric) is None


def test_counts_keep_their_videos_among_more(counts):
    wider = counts.on([1, 2, 5, 7, 9]).ratios("miou")
    assert (wider[[1, 2, 4]] == counts.ratios("miou")).all()
    assert not wider[[0, 3]].any()
