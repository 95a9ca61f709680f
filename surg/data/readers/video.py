"""Opens video files, and extracts single frames from them."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from surg.data.checks.findings import BadFile, examples
from surg.data.readers.pictures import MAX_SIDE, encode, too_large_error

# The video is lossy already, and PNG would take several times the space.
JPEG_SETTINGS = {"quality": 95, "subsampling": 0}


@contextmanager
def open_video(path: Path, threads: int = 1) -> Iterator[tuple[Any, Any]]:
    """Open a video, and yield PyAV's container and its first video stream.

    Raises:
        BadFile: The file cannot be opened, or decoding it within the block fails.
    """
    import av

    # FFmpeg would otherwise fetch whatever a playlist, disguised as a video, lists.
    no_protocol = {"protocol_whitelist": "none"}
    try:
        # Given a name instead of a file object, FFmpeg may read it as a protocol or a pattern.
        with path.open("rb") as file, av.open(file, "r", options=no_protocol) as container:
            if not container.streams.video:
                raise BadFile(path, "holds no video stream. Download it again.")
            stream = container.streams.video[0]
            codec = stream.codec_context
            if codec is None:
                raise BadFile(path, "has an unknown codec. Convert it to H.264.")
            if max(codec.width, codec.height) > MAX_SIDE:
                raise too_large_error(path)
            codec.thread_type = "AUTO"
            codec.thread_count = threads
            yield container, stream
    except (av.FFmpegError, OSError) as error:
        raise BadFile(path, f"cannot be decoded ({error.strerror}). Download it again.") from error


def extract_frames(
    path: Path, indices: Collection[int], threads: int
) -> Iterator[tuple[int, bytes]]:
    """Yield the frames at these zero-based indices, each with its index, encoded as JPEG.

    Frames are counted from the start: seeking in an AVI file can land beside the wanted frame.
    """
    wanted = set(indices)
    decoded = 0
    with open_video(path, threads) as (container, stream):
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
