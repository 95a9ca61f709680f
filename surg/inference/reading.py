"""Frames from pictures and videos, one at a time and upright."""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any

import av
import cv2
import numpy as np
from av.video.reformatter import VideoReformatter

from surg.data.findings import BadFile, counted
from surg.data.readers.pictures import read_picture
from surg.data.readers.video import opened_video
from surg.data.store.frames import Pixels
from surg.inference.inputs import Input

USUAL_RATE = Fraction(25)  # for a bare stream, which states none


@dataclass(frozen=True)
class Timing:
    """A video's clock and pixel shape, which its overlay keeps."""

    time_base: Fraction
    rate: Fraction
    pixel_aspect: Fraction | None
    frame_count: int  # as the file claims; 0 if it does not say


@dataclass(frozen=True)
class InputFrame:
    source: Input
    image: Pixels  # height × width × RGB
    # The rest is for frames of a video. Times are in ticks of its time base.
    index: int | None = None
    timing: Timing | None = None
    time: int = 0
    duration: int = 0


def read_frames(source: Input) -> Iterator[InputFrame]:
    """Raises BadFile, for a damaged video after the frames that could be read."""
    if source.is_video:
        yield from _video_frames(source)
    else:
        pixels = read_picture(source.path).pixels
        yield InputFrame(source, np.asarray(cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB)))


def _video_frames(source: Input) -> Iterator[InputFrame]:
    # One converter for the whole video: setting it up takes longer than converting a frame.
    to_rgb = partial(VideoReformatter().reformat, format="rgb24", threads=1)
    index, time, start, damaged = 0, -1, None, False
    with opened_video(source.path) as (container, stream):
        timing, duration = None, 0
        for frame in _decoded(container, stream):
            if frame is None or frame.is_corrupt:
                damaged = True
            if frame is None:
                continue
            turns = round(frame.rotation / 90) % 4
            timing = timing or _timing(container, stream, sideways=turns % 2 == 1)
            start = (frame.pts or 0) if start is None else start
            stated = -1 if frame.pts is None else frame.pts - start
            time = stated if stated > time else max(0, time + duration)
            duration = frame.duration or max(1, round(1 / timing.rate / timing.time_base))
            image = np.ascontiguousarray(np.rot90(to_rgb(frame).to_ndarray(), turns), np.uint8)
            yield InputFrame(source, image, index, timing, time, duration)
            index += 1
        if timing is None:
            raise BadFile(source.path, "has no frame that can be decoded. Copy it again.")
        if damaged or _ends_early(container, stream, (time + duration) * timing.time_base):
            raise BadFile(
                source.path,
                f"is truncated or damaged; {counted(index, 'frame')} could be read. Copy it again.",
            )


def _decoded(container: Any, stream: Any) -> Iterator[Any]:
    """None for a packet that cannot be decoded. The next key frame usually can."""
    for packet in container.demux(stream):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            yield None
        if packet.is_corrupt:
            yield None


def _stated_seconds(container: Any, stream: Any) -> float:
    """0 where the file does not say. The container's length may be that of a longer sound track."""
    if container.format.name == "avi" and stream.frames and stream.average_rate:
        return float(stream.frames / stream.average_rate)  # FFmpeg fits its length to what is left
    if stream.duration:
        return float(stream.duration * stream.time_base)
    if len(container.streams) == 1:
        return float((container.duration or 0) / av.time_base)
    return 0.0


def _ends_early(container: Any, stream: Any, seconds: Fraction) -> bool:
    # FFmpeg takes the end of a truncated file for the end of the video.
    stated = _stated_seconds(container, stream)
    offset = float((stream.start_time or 0) * stream.time_base)  # some formats count it in
    return seconds + max(offset, 0) < stated - max(0.5, 4 / float(stream.guessed_rate or 25))


def _timing(container: Any, stream: Any, *, sideways: bool) -> Timing:
    rate, aspect = stream.average_rate or stream.guessed_rate, stream.sample_aspect_ratio
    rate = _fraction(rate) if rate else USUAL_RATE
    return Timing(
        time_base=_fraction(stream.time_base),
        rate=rate,
        pixel_aspect=_fraction(aspect) ** (-1 if sideways else 1) if aspect else None,
        frame_count=stream.frames or round(_stated_seconds(container, stream) * rate),
    )


def _fraction(ratio: Any) -> Fraction:
    return Fraction(ratio.numerator, ratio.denominator)
