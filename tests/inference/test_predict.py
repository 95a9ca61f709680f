import csv
import json
import shutil
import socket
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from surg.data.store.catalog import open_dataset
from surg.data.store.overlay import PALETTE, overlay
from surg.inference.bundle import open_bundle
from surg.inference.drawing import OverlayRenderer
from surg.inference.inputs import plan_prediction
from surg.inference.predict import MAX_BATCH_FRAMES, run_prediction
from surg.models.network import upsample
from surg.progress import ignore_progress
from surg.registry.versions import BUNDLE_PATH
from tests.registry.sweeps import write_video

pytestmark = pytest.mark.usefixtures("promoted_home")


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def read_pixels(path):
    return np.asarray(Image.open(path))


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_video(path):
    """Return the time and the RGB image of each frame."""
    with av.open(path) as container:
        return [(frame.time, frame.to_ndarray(format="rgb24")) for frame in container.decode()]


def test_segment_equals_the_argmax_of_the_upsampled_logits(segmenter, frames):
    upsampled = upsample(segmenter.coarse_logits(frames).contiguous(), frames.shape[1:3])
    expected = torch.tensor(segmenter.class_ids)[upsampled.argmax(1)].numpy()
    assert len(np.unique(expected)) > 2
    assert np.array_equal(segmenter.segment(frames), expected)


@pytest.mark.parametrize("fixture", ["model", "text_model"])
def test_label_maps_score_what_promotion_recorded(cli, request, fixture, source, out, tmp_path):
    model = request.getfixturevalue(fixture)
    dataset = open_dataset("tiny")
    truth = tmp_path / "true"
    for row in np.flatnonzero(np.array(dataset.splits()) == "test").tolist():
        for folder, picture in ((source, dataset.image(row)), (truth, dataset.mask(row))):
            (folder / f"video{row % 2}").mkdir(parents=True, exist_ok=True)
            picture.save(folder / f"video{row % 2}" / f"{row}.png")
    cli("predict", model, source, "--out", out)
    scores = json.loads(cli("score", truth, out / "labels", "--json").out)
    recorded = json.loads((model / "lineage.json").read_text())["metrics"]
    for name in ("miou", "challenge_iou", "isi_iou", "mc_iou", "dice", "nsd"):
        assert scores[name] == pytest.approx(recorded[f"native/test/{name}"], abs=1e-3)


def test_every_kind_of_picture_gets_a_palette_map_of_its_size(
    cli, model, segmenter, frames, source, out
):
    picture = Image.fromarray(frames[0])
    grey = picture.convert("L")
    odd = picture.resize((333, 77))
    dot = picture.resize((1, 1))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    picture.rotate(90, expand=True).save(source / "turned.png", exif=exif)
    picture.convert("RGBA").save(source / "rgba.png")
    grey.save(source / "grey.tif")
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(source / "deep.png")
    odd.save(source / "odd.v2.bmp")
    dot.save(source / "dot.png")
    cli("predict", model, source, "--out", out)
    upright = {"turned": picture, "rgba": picture, "grey": grey, "deep": grey}
    for name, image in (upright | {"odd.v2": odd, "dot": dot}).items():
        label_map = Image.open(out / "labels" / f"{name}.png")
        assert (label_map.mode, label_map.size) == ("P", image.size)
        assert label_map.getpalette() == PALETTE.ravel().tolist()
        (expected,) = segmenter.segment([np.asarray(image.convert("RGB"))])
        assert (np.asarray(label_map) == expected).mean() > 0.9999
        assert Image.open(out / "overlays" / f"{name}.jpg").width == image.width


def test_an_overlay_tints_the_labels_above_a_legend(frames):
    labels = np.zeros(frames[0].shape[:2], np.uint8)
    labels[10:50, 30:90] = 1
    labels[40:, 200:] = 3
    drawn = OverlayRenderer({1: "grasper", 3: "Ножницы " * 3}, PALETTE).draw(frames[0], labels)
    assert np.array_equal(drawn[: len(labels)], overlay(frames[0], labels))
    legend = set(map(tuple, drawn[len(labels) :].reshape(-1, 3).tolist()))
    assert [tuple(PALETTE[label].tolist()) in legend for label in (1, 2, 3)] == [True, False, True]


def test_a_video_keeps_its_timing(cli, model, segmenter, frames, source, out):
    times = [0, 40, 80, 200, 233, 300, 1000, 1040, 1081, 1500, 1540]
    odd = frames[: len(times), :127, :223]
    video = write_video(source / "case 1.mkv", odd, times, pixels="yuv444p")
    cli("predict", model, video, "--out", out)
    overlays = read_video(out / "overlays/case 1.mp4")
    table = read_csv(out / "tables/case 1.csv")
    assert [round(1000 * time) for time, _ in overlays] == times
    assert [round(1000 * float(row["seconds"])) for row in table] == times
    for index, (_, image) in enumerate(read_video(video)):
        labels = read_pixels(out / f"labels/case 1/{index:06}.png")
        assert (labels == segmenter.segment([image])[0]).mean() > 0.9999
        assert (
            np.abs(overlays[index][1][:127, :223] - overlay(image, labels).astype(int)).mean() < 7
        )
        areas = {name: 100 * (labels == n).mean() for n, name in enumerate(segmenter.classes) if n}
        for name, area in areas.items():
            assert float(table[index][f"{name} (% of frame)"]) == pytest.approx(area, abs=1e-3)
        assert table[index]["instruments"] == "; ".join(n for n in areas if areas[n] >= 0.1)
    assert any(row["instruments"] for row in table)

    write_video(video, frames[:3])
    cli("predict", model, video, "--out", out)
    assert len(list((out / "labels/case 1").iterdir())) == 3


def test_every_video_format_keeps_its_orientation_and_frame_times(cli, model, frames, source, out):
    write_video(source / "a.avi", frames[:6], codec="mpeg4")
    write_video(source / "b.ts", frames[:6])  # its timestamps do not start at 0
    write_video(source / "c.h264", frames[:6])  # no timestamps at all
    write_video(source / "d.mp4", np.rot90(frames[:6], -1, (1, 2)), turn=90)
    cli("predict", model, source, "--out", out)
    for name in "abcd":
        overlays = read_video(out / f"overlays/{name}.mp4")
        assert [time for time, _ in overlays] == pytest.approx(np.arange(6) / 25)
        assert np.abs(overlays[0][1][:128] - frames[0].astype(int)).mean() < 15
        with av.open(out / f"overlays/{name}.mp4") as container:
            assert container.duration == pytest.approx(240_000, abs=1000)


def test_broken_files_are_listed_and_the_others_are_segmented(cli, model, frames, source, out):
    Image.fromarray(frames[0]).save(source / "z good.jpg")
    write_video(source / "cut.avi", [*frames] * 3, codec="mpeg4")
    write_video(source / "cut.mkv", [*frames] * 3)
    write_video(source / "cut.mp4", [*frames] * 3, movflags="faststart")
    shutil.copy(source / "z good.jpg", source / "cut.jpg")
    for path in source.glob("cut.*"):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    (source / "empty.png").touch()
    (source / "text.mov").write_text("not a video")
    (source / "notes.txt").write_text("not a picture, and not an error")
    output = cli("predict", model, source, "--out", out, "--json", status=1)
    broken = ["cut.avi", "cut.jpg", "cut.mkv", "cut.mp4", "empty.png", "text.mov"]
    assert len(json.loads(output.out)["failed"]) == len(broken)
    assert all(f"{source / name}:" in output.err for name in broken)
    assert (out / "labels/z good.png").exists()
    assert 0 < len(read_video(out / "overlays/cut.mkv.mp4")) < 3 * len(frames)
    assert "is empty" in cli("predict", model, source / "empty.png", "--out", out, status=2).err


def test_a_playlist_makes_no_network_request(cli, model, source, out):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}/part.ts"
        lines = ["#EXTM3U", "#EXT-X-TARGETDURATION:1", "#EXTINF:1,", address, "#EXT-X-ENDLIST"]
        (source / "list.m3u8").write_text("\n".join(lines))
        cli("predict", model, source / "list.m3u8", "--out", out, status=2)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_inputs_are_never_overwritten(cli, model, frames, source, out):
    picture = Image.fromarray(frames[0])
    for name in ("a.png", "a.jpg", "=1+1.png"):
        picture.save(source / name)
    for _ in range(2):  # the second run must not take the first one's results for inputs
        cli("predict", model, source, "--out", source)
    names = {path.name for path in (source / "labels").glob("*.png")}
    assert names == {"a.png.png", "a.jpg.png", "=1+1.png"}
    assert read_csv(source / "tables/in.csv")[0]["file"] == "'=1+1.png"

    (source / "labels/=1+1.png").unlink()
    (source / "labels/=1+1.png").hardlink_to(source / "=1+1.png")
    cli("predict", model, source, "--out", source)
    assert np.array_equal(read_pixels(source / "=1+1.png"), frames[0])
    for inside in (source / "overlays", source / "labels/a.png.png"):
        assert "another --out" in cli("predict", model, inside, "--out", source, status=2).err
    (source / "link.png").symlink_to(source / "labels/a.png.png")
    assert "link.png" in cli("predict", model, source, "--out", source, status=2).err

    cli("predict", model, source / "a.png", "--out", out)
    shutil.rmtree(out / "labels")
    (out / "labels").mkdir()
    picture.save(out / "labels/a.png")  # someone's annotation, where results once were
    assert "did not make" in cli("predict", model, source / "a.png", "--out", out, status=2).err
    assert "did not make" in cli("demo", "--out", out, status=2).err
    assert np.array_equal(read_pixels(out / "labels/a.png"), frames[0])


def test_a_users_mistake_gets_a_clear_message(cli, model, frames, source, out, tmp_path):
    assert "does not exist" in cli("predict", model, source / "x.png", "--out", out, status=2).err
    assert "holds no pictures" in cli("predict", model, source, "--out", out, status=2).err
    Image.fromarray(frames[0]).save(source / "a.png")
    assert "Cannot write" in cli("predict", model, source, "--out", source / "a.png", status=2).err
    refusal = cli("predict", model, source, "--out", out, "--prompt", "hook", status=2)
    assert "reads no text" in refusal.err
    copy = shutil.copytree(model, tmp_path / "copy")
    (copy / BUNDLE_PATH / "head.safetensors").write_bytes(b"cut")
    assert "damaged" in cli("predict", copy, source, "--out", out, status=2).err
    (copy / BUNDLE_PATH / "model.json").write_text('{"format": 99}')
    assert "newer surg" in cli("predict", copy, source, "--out", out, status=2).err
    assert not out.exists()


def test_a_prompt_gives_a_mask_and_an_existence_probability(cli, text_model, frames, source, out):
    frame = source / "frame.png"
    Image.fromarray(frames[0]).save(frame)
    (expected,) = open_bundle(text_model / BUNDLE_PATH).find(frames[:1], "the hook")
    printed = cli("predict", text_model, frame, "--out", out, "--prompt", "the hook").out
    presence = "in 1 frame" if expected.present else "absent"
    assert f"the hook: {presence} (existence {expected.existence:.2f})" in printed
    assert np.array_equal(read_pixels(out / "labels/frame.png"), expected.mask)
    (row,) = read_csv(out / "tables/frame.csv")
    assert float(row["existence"]) == pytest.approx(expected.existence, abs=1e-5)
    for prompt in (" ", "hook " * 600):
        refusal = cli("predict", text_model, frame, "--out", out, "--prompt", prompt, status=2)
        assert "--prompt" in refusal.err


def test_reading_stays_a_few_batches_ahead_of_writing(segmenter, frames, source, out):
    video = write_video(source / "long.mp4", [*frames] * 6)
    frames_ahead = []

    def report(label, done, total):
        if label == "long.mp4":
            frames_ahead.append(done - len(list(out.glob("labels/long/*"))))

    result = run_prediction(segmenter, PALETTE, plan_prediction(video, out), None, report)
    assert result.frames == 6 * len(frames) <= len(frames_ahead)
    assert max(frames_ahead) <= 3 * MAX_BATCH_FRAMES


@pytest.mark.parametrize(("rotation", "expected"), [(0, Fraction(4, 3)), (90, Fraction(3, 4))])
def test_an_overlay_keeps_non_square_pixels(segmenter, frames, source, out, rotation, expected):
    with av.open(source / "wide.mp4", "w") as container:
        stream = container.add_stream("libx264", 25)
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)
        stream.set_display_rotation(rotation)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(frames[0], "rgb24")))
        container.mux(stream.encode(None))
    run_prediction(segmenter, PALETTE, plan_prediction(source, out), None, ignore_progress)
    with av.open(out / "overlays/wide.mp4") as container:
        assert float(container.streams.video[0].sample_aspect_ratio) == pytest.approx(expected)
