"""Opening a video file, and taking single frames from it."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from surg.data.findings import BadFile, examples
from surg.data.readers.pictures import MAX_SIDE, encode, too_large_error

# The video is lossy already, and PNG would take several times the space.
JPEG_SETTINGS = {"quality": 95, "subsampling": 0}


@contextmanager
def opened_video(path: Path, threads: int = 1) -> Iterator[tuple[Any, Any]]:
    """PyAV's container and first video stream. What goes wrong in decoding names the file."""
    import av

    # A playlist passed off as a video would otherwise have FFmpeg fetch what it lists.
    no_protocol = {"protocol_whitelist": "none"}
    try:
        # A file object, so that FFmpeg takes no part of the name for a protocol or a pattern.
        with path.open("rb") as file, av.open(file, "r", options=no_protocol) as container:
            if not container.streams.video:
                raise BadFile(path, "holds no video stream. Download it again.")
            stream = container.streams.video[0]
            if stream.codec_context is None:
                raise BadFile(path, "has an unknown codec. Convert it to H.264.")
            if max(stream.width, stream.height) > MAX_SIDE:
                raise too_large_error(path)
            stream.thread_type, stream.codec_context.thread_count = "AUTO", threads
            yield container, stream
    except (av.FFmpegError, OSError) as error:
        raise BadFile(path, f"cannot be decoded ({error.strerror}). Download it again.") from error


def extract_frames(
    path: Path, indices: Collection[int], threads: int
) -> Iterator[tuple[int, bytes]]:
    """The frames at these zero-based indices, as JPEG.

    Frames are counted from the start: seeking in an AVI file can land beside the wanted frame.
    """
    wanted, decoded = set(indices), 0
    with opened_video(path, threads) as (container, stream):
        for index, frame in enumerate(container.decode(stream)):
            decoded += 1
            if frame.is_corrupt:
                raise BadFile(path, f"is damaged at frame {index:,}. Download it again.")
            if index in wanted:
                yield index, encode(frame.to_image(), "JPEG", **JPEG_SETTINGS)
                wanted.remove(index)
                if not wanted:
                    return
    raise BadFile(
        path,
        f"ends after {decoded:,} frames, but there are masks for frames "
        f"{examples(sorted(wanted))}. It may be truncated: download it again.",
    )
