"""Tests inferring each frame's video from its path."""

from pathlib import Path

import pytest

from surg.data.checks.findings import BadFile, Findings
from surg.data.checks.mask_values import Legend
from surg.data.readers.masks import MaskFile
from surg.data.source import Options, Sample
from surg.data.splits.grouping import infer_videos, unify_spellings

SHORT_VIDEOS = (range(11, 31), range(3))
LONG_VIDEOS = (range(11, 14), range(440, 460))
SQUARE = (range(11, 13), range(450, 452))
ANY_SHAPE = pytest.mark.parametrize(
    "shape", [SHORT_VIDEOS, LONG_VIDEOS, SQUARE], ids=["short", "long", "square"]
)


def inferred_videos(names, pattern=None):
    paths = [Path(f"{name}.png") for name in names]
    samples = [
        Sample(name=path.as_posix(), video="", image=path, mask=MaskFile(path, Legend({})))
        for path in paths
    ]
    infer_videos(samples, Options(video_pattern=pattern), Findings())
    return [sample.video for sample in samples]


def format_names(form, shape):
    """Return a name per frame. `k` alternates like a camera or clip number, and `h` is a hash."""
    videos, frames = shape
    return [
        form.format(v=v, f=f, k=f % 2, eye=("left", "right")[f % 2], h=f"a{v * 7919 + f:07x}")
        for v in videos
        for f in frames
    ]


@ANY_SHAPE
@pytest.mark.parametrize(
    ("form", "video"),
    [
        ("op{v}_{f}", "op{v}"),
        ("op{v} ({f})", "op{v}"),
        ("{f:04}_op{v}", "op{v}"),
        ("{f}_op{v}", "op{v}"),
        ("img{f}-Video_{v}", "Video_{v}"),
        ("video_{v}_{f}", "video_{v}"),
        ("chole{v}_{f}", "chole{v}"),
        ("{v}_{f:04}", "{v}"),
        ("{v}_frame{f}", "{v}"),
        ("frame{f}_chole{v}", "chole{v}"),
        ("frame_{f:06}_{v}", "{v}"),
        ("op{v}_{f}_v2", "op{v}"),
        ("op{v}_{f}.5", "op{v}"),
        ("op{v}_clip{k}_{f}", "op{v}"),
        ("cam{k}_frame{f}_op{v}", "op{v}"),
        ("{eye}_op{v}_{f}", "op{v}"),
        ("chole{v}_{eye}_{f}", "chole{v}"),
        ("{v}_{k}_{f:04}", "{v}"),
        ("2023-01-{v}_10-{k}-{f}", "2023-01-{v}"),
        ("202301{v}_case1_{f}", "202301{v}_case1"),
        ("{h}-op{v}_{f}", "op{v}"),
        ("{v}_{f:04}_jpg.rf.{h}", "{v}"),
        ("chole{v}/{f}", "chole{v}"),
        ("op{v}/clip{k}/{f}", "op{v}"),
        ("patient{v}/video1_{f}", "patient{v}"),
        ("{eye}/op{v}_{f}", "op{v}"),
        ("{v}/{eye}/{f}", "{v}"),
        ("{f:04}_op{v}/img", "op{v}"),
        ("case1/op{v}/{f}", "case1/op{v}"),
    ],
)
def test_frames_of_one_video_stay_together(form, video, shape):
    assert inferred_videos(format_names(form, shape)) == format_names(video, shape)


@pytest.mark.parametrize("form", ["{f:04}", "{f}_v2", "{f}_{eye}", "video_{f}", "{h}"])
def test_names_without_a_video_form_one_video(form):
    assert set(inferred_videos(format_names(form, ([11], range(440, 460))))) == {"video"}


@pytest.mark.parametrize("shape", [LONG_VIDEOS, SQUARE], ids=["long", "square"])
@pytest.mark.parametrize("form", ["{f:04}_{v}", "{f}_{v}", "img{f}_{v}", "{f:04}_chole{v}"])
def test_a_number_that_may_count_frames_is_never_taken_for_the_video(form, shape):
    names = format_names(form, shape)
    with pytest.raises(BadFile, match=r"whether 0?4[45]0 or 11 numbers its video.*\\D\*\$"):
        inferred_videos(names)
    assert inferred_videos(names, r"(\d+)\D*$") == format_names("{v}", shape)


def test_folders_that_divide_a_named_video_are_refused():
    with pytest.raises(BadFile, match=r"'batch1', or to 'op11', which also has frames in 'batch0'"):
        inferred_videos(format_names("batch{k}/op{v}_{f}", SQUARE))


def test_forms_may_be_mixed():
    names = ["op1_0450", "0451_OP01", "op1_0451 (1)", "alice_7", "alice_8", "bob_7"]
    assert inferred_videos(names) == ["op1"] * 3 + ["alice", "alice", "bob"]


def test_endoscapes_names_give_its_videos(real_data):
    names = [path.stem for path in (real_data / "endoscapes/images").iterdir()]
    assert inferred_videos(names) == [name.partition("_")[0] for name in names]


def test_spellings_of_one_video():
    videos = ["Case 7", "case_07", "7", "7.0", "1_11", "11_1", "case70", "0", ""]
    assert unify_spellings(videos) == ["Case 7", "Case 7", "7", "7", *videos[4:]]
