import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from surg.data.splits.draw import VideoSummary, draw_splits
from surg.errors import UserError
from tests.data import downloads
from tests.data.expected import Download


def video(shows=(1,), frames=10, source="own", split=None):
    return VideoSummary(
        source=source, frames=frames, present=np.array(shows, bool), split=split, fold=None
    )


def gaps(videos, groups, names):
    shows, groups = np.array([each.present for each in videos]), np.array(groups)
    return [int((shows.any(0) & ~shows[groups == name].any(0)).sum()) for name in names]


some_videos = st.lists(
    st.builds(video, st.tuples(*[st.booleans()] * 4), st.integers(1, 500)), min_size=3, max_size=6
)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(some_videos, st.integers(0, 99))
def test_classes_reach_as_many_splits_as_any_assignment_allows(videos, seed):
    def quality(splits):
        train, val, test = gaps(videos, splits, names)
        return train, val + test

    names = ("train", "val", "test")
    every = itertools.product(names, repeat=len(videos))
    splits, _ = draw_splits(videos, {}, None, seed)
    assert set(splits) == set(names)
    assert quality(splits) == min(quality(each) for each in every if len(set(each)) == 3)


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(some_videos, st.integers(2, 3), st.integers(0, 99))
def test_folds_test_each_video_once(videos, count, seed):
    _, folds = draw_splits(videos, {}, count, seed)
    assert len(folds) == count
    assert (np.array(folds) == "test").sum(axis=0).tolist() == [1] * len(videos)
    assert all({"train", "test"} <= set(fold) for fold in folds)


@pytest.mark.parametrize("count", [66, 600])
def test_long_tail_is_covered_at_the_usual_shares_and_follows_the_seed(count):
    rng = np.random.default_rng(0)
    shows = rng.random((count, 18)) < np.geomspace(0.8, 0.5 / count, 18)
    for column in shows.T:
        column[rng.choice(count, 3, replace=False)] = True
    videos = [video(row, rng.integers(100, 700)) for row in shows]
    sizes = np.array([each.frames for each in videos])
    first, again, other = (draw_splits(videos, {}, None, seed)[0] for seed in (0, 0, 1))
    assert first == again != other
    assert gaps(videos, first, ["train", "val", "test"]) == [0, 0, 0]
    for name, share in (("train", 0.7), ("val", 0.15), ("test", 0.15)):
        assert sizes[np.array(first) == name].sum() / sizes.sum() == pytest.approx(share, abs=0.05)


@pytest.mark.parametrize("held_out", ["val", "test"])
def test_a_missing_split_comes_from_the_training_videos(held_out):
    videos = [video(split="train") for _ in range(6)] + [video(split=held_out)]
    splits, _ = draw_splits(videos, {}, None, 0)
    assert [index for index, split in enumerate(splits) if split == held_out] == [6]
    assert splits.count("train") == 5


def test_folds_leave_a_given_test_set_alone():
    videos = [video(split="train") for _ in range(6)] + [video(split="test")]
    folds = np.array(draw_splits(videos, {}, 3, 0)[1])
    assert (folds == "test").sum(axis=0).tolist() == [0] * 6 + [3]
    assert (folds == "val").sum(axis=0).tolist() == [1] * 6 + [0]


def test_each_source_is_in_each_split_and_lone_videos_are_pooled():
    videos = [video(source=name) for name in "aaabbbbbbb"] + [video(source=name) for name in "xyz"]
    splits, _ = draw_splits(videos, {}, None, 0)
    assert set(splits[:3]) == set(splits[3:10]) == set(splits[10:]) == {"train", "val", "test"}


def test_few_videos_go_to_training_first():
    assert draw_splits([video()], {}, None, 0)[0] == ["train"]
    assert sorted(draw_splits([video(), video()], {}, None, 0)[0]) == ["train", "val"]
    with pytest.raises(UserError, match="2 videos"):
        draw_splits([video(), video()], {}, 3, 0)


def videos_in(dataset, split, fold=None):
    names = dataset.index["video"].to_pylist()
    return {name for name, each in zip(names, dataset.splits(fold), strict=True) if each == split}


def test_endovis_2017_has_its_published_folds(root, load, import_error):
    downloads.isinet2017(root)
    dataset = load(root)
    for fold, numbers in enumerate([(1, 3), (2, 5), (4, 8), (6, 7)]):
        assert videos_in(dataset, "test", fold) == {f"seq{number}" for number in numbers}
        assert 1 <= len(videos_in(dataset, "val", fold)) <= 2
    assert dataset.splits() == dataset.splits(0)
    with pytest.raises(UserError, match="0 to 3"):
        dataset.splits(4)
    assert "4 published folds" in import_error(root, folds=5)


def test_official_test_frames_may_continue_training_videos_but_no_fold_uses_them(root, load):
    downloads.resized2017(root)
    dataset = load(root)
    assert videos_in(dataset, "test") == {"seq1", "seq10"}
    assert videos_in(dataset, "train") | videos_in(dataset, "val") == {"seq1", "seq2"}
    assert any("continue its training videos" in note for note in dataset.notes)
    assert videos_in(dataset, "unused", 1) == {"seq1", "seq10"}
    assert videos_in(dataset, "test", 1) == {"seq2"}


def test_merged_sources_keep_their_split_in_every_published_fold(root, load):
    downloads.isinet2017(root / "a")
    downloads.cholecseg8k(root / "b")
    dataset = load(root / "a", root / "b", test_videos=["cholecseg8k:12"])
    assert videos_in(dataset, "test") == {"seq1", "seq3", "video12"}
    assert all(dataset.splits(fold)[8:] == dataset.splits()[8:] for fold in range(4))


def test_a_test_video_may_be_named_by_its_number(root, load):
    for number in range(4):
        Download(root).add(f"images/op0{number}_1.png", f"masks/op0{number}_1.png", "", [(1, "")])
    (root / "classes.csv").write_text("id,name\n1,grasper")
    assert videos_in(load(root, test_videos=["0", "02"]), "test") == {"op00", "op02"}


def test_unknown_test_video_and_missing_folds_are_named(root, load, import_error):
    downloads.cholecseg8k(root)
    assert "Did you mean 'video48'" in import_error(root, test_videos=["vidoe48"])
    with pytest.raises(UserError, match="--folds"):
        load(root).splits(0)
