"""Tests reading images and masks in all their encodings."""

import struct
import time
import zlib

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from surg.data.checks.findings import BadFile
from surg.data.checks.mask_values import Legend
from surg.data.readers.masks import MaskFile, merge_layers
from surg.data.readers.pictures import read_image
from surg.data.store.run_length import RunLengthMask
from tests.data.downloads import frames_csv
from tests.data.expected import LEFT, RIGHT, draw_image, draw_mask

quick = settings(max_examples=50, deadline=None, derandomize=True, database=None)
masks = arrays(np.uint8, (5, 7), elements=st.sampled_from([0, 1, 2, 255]))


@quick
@given(masks, arrays(np.uint8, 256, elements=st.integers(0, 3)))
def test_runs_agree_with_pixels(mask, table):
    runs = RunLengthMask.of(mask)
    assert np.array_equal(RunLengthMask.from_bytes((5, 7), runs.to_bytes()).to_array(), mask)
    assert runs.pixels_per_class(3).tolist() == [(mask == value).sum() for value in range(3)]
    assert (
        runs.with_values(table[runs.values]).to_bytes() == RunLengthMask.of(table[mask]).to_bytes()
    )


@quick
@given(st.lists(masks, min_size=1, max_size=4))
def test_layers_are_painted_over_and_never_summed(layers):
    expected = np.zeros((5, 7), np.uint8)
    for layer in layers:
        expected[layer > 0] = layer[layer > 0]
    assert np.array_equal(
        merge_layers([RunLengthMask.of(layer) for layer in layers]).to_array(), expected
    )


def with_palette(indices, greys):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette([grey for grey in greys for _ in range(3)])
    return image


MASK = draw_mask([(LEFT, 2), (RIGHT, 255)])
ORDINALS = draw_mask([(LEFT, 1), (RIGHT, 2)])
WRITERS = {
    "16-bit, scaled": lambda path: Image.fromarray(MASK.astype(np.uint16) * 257).save(path),
    "16-bit RGB": lambda path: cv2.imwrite(path, np.dstack([MASK.astype(np.uint16)] * 3)),
    "grey and alpha": lambda path: Image.fromarray(MASK).convert("LA").save(path),
    "optimised palette": lambda path: with_palette(ORDINALS, [0, 2, 255]).save(path),
    "display palette": lambda path: with_palette(MASK, [0, 80, 160, *range(3, 256)]).save(path),
    "32-bit TIFF": lambda path: Image.fromarray(MASK.astype(np.int32)).save(path, "TIFF"),
    "float TIFF": lambda path: Image.fromarray(MASK.astype(np.float32)).save(path, "TIFF"),
}


@pytest.mark.parametrize("form", WRITERS)
def test_unusual_masks_keep_their_ids(tmp_path, form):
    WRITERS[form](tmp_path / "mask.png")
    legend = Legend({0: 0, 1: 1, 2: 2, 255: 255})
    assert np.array_equal(MaskFile(tmp_path / "mask.png", legend).read().to_array(), MASK)


@pytest.mark.parametrize("legend", [{0: 0, 1: 1, 255: 255}, {0: 0, 255: 1}])
def test_black_and_white_masks_show_the_one_class(tmp_path, legend):
    mask = draw_mask([(LEFT, 1)])
    for image in (Image.fromarray(mask > 0), with_palette(mask, [0, 255])):
        image.save(tmp_path / "mask.png")
        read = MaskFile(tmp_path / "mask.png", Legend(legend)).read()
        assert np.array_equal(read.to_array(), mask)


def test_jpeg_masks_are_refused(tmp_path):
    Image.fromarray(MASK).save(tmp_path / "mask.png", "JPEG")
    with pytest.raises(BadFile, match="is a JPEG"):
        MaskFile(tmp_path / "mask.png", Legend({})).read()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "BMP", "TIFF", "WEBP"])
def test_a_truncated_file_is_refused_or_decodes_completely(tmp_path, kind):
    path = tmp_path / "frame"
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (24, 24, 3), np.uint8)).save(
        path, kind
    )
    whole, data = read_image(path).pixels, path.read_bytes()
    refused = 0
    for length in range(0, len(data), 13):
        try:
            assert np.array_equal(read_image(path, data[:length]).pixels, whole)
        except BadFile:
            refused += 1
    assert refused > 0.9 * len(data) / 13


def test_16_bit_and_very_large_images_keep_their_pixels(root, load):
    first, second, *_ = frames_csv(root).frames
    Image.fromarray(draw_mask([(LEFT, 200)], 7).astype(np.uint16) * 257).save(first.image)
    large = np.broadcast_to(np.arange(2400, dtype=np.uint8)[:, None, None], (2400, 2000, 3))
    Image.fromarray(large).save(second.image, "BMP")
    Image.new("RGB", (2000, 2400), (1, 1, 1)).save(second.masks[0], "BMP")
    dataset = load(root)
    assert np.array_equal(dataset.image(0), draw_mask([(LEFT, (200,) * 3)], (7,) * 3))
    assert np.array_equal(read_image(second.image).pixels[..., :3], large)
    assert dataset.class_pixels()[1].tolist() == [0, 4_800_000, 0]


@pytest.mark.parametrize("mask_is_upright", [True, False])
def test_exif_rotation_follows_the_mask(root, load, mask_is_upright):
    frame = frames_csv(root).frames[0]
    upright = draw_image(frame.shade)
    exif = Image.Exif()
    exif[0x0112] = 6  # shown turned clockwise by 90°
    Image.fromarray(np.rot90(upright)).save(frame.image, exif=exif)
    if not mask_is_upright:
        Image.fromarray(np.rot90(Image.open(frame.masks[0]))).save(frame.masks[0])
    dataset = load(root)
    assert np.array_equal(dataset.image(0), upright if mask_is_upright else np.rot90(upright))
    assert any("EXIF" in note for note in dataset.notes) == mask_is_upright


@pytest.mark.parametrize("side", [8193, 100_000])
def test_huge_images_are_refused_from_their_header(root, import_error, side):
    frame = frames_csv(root).frames[0]
    data = frame.image.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    frame.image.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    start = time.process_time()
    assert f"{frame.image}: is over the limit of 8192" in import_error(root)
    assert time.process_time() - start < 1
