"""Taking single frames from a video file."""

from collections.abc import Collection, Iterator
from pathlib import Path

from surg.data.findings import BadFile, examples
from surg.data.pictures import LONGEST_SIDE, encode, too_large

# The video is lossy already, and PNG would take several times the space.
JPEG_SETTINGS = {"quality": 95, "subsampling": 0}


def frames_at(path: Path, indices: Collection[int], threads: int) -> Iterator[tuple[int, bytes]]:
    """The frames at these zero-based indices, as JPEG.

    Frames are counted from the start: seeking in an AVI file can land beside the wanted frame.
    """
    import av

    wanted, decoded = set(indices), 0
    try:
        # A file object, so that FFmpeg takes no part of the name for a protocol or a pattern.
        with path.open("rb") as file, av.open(file, "r") as container:
            if not container.streams.video:
                raise BadFile(path, "holds no video stream. Download it again.")
            stream = container.streams.video[0]
            if max(stream.width, stream.height) > LONGEST_SIDE:
                raise too_large(path)
            stream.thread_type, stream.codec_context.thread_count = "AUTO", threads
            for index, frame in enumerate(container.decode(stream)):
                decoded += 1
                if frame.is_corrupt:
                    raise BadFile(path, f"is damaged at frame {index:,}. Download it again.")
                if index in wanted:
                    yield index, encode(frame.to_image(), "JPEG", **JPEG_SETTINGS)
                    wanted.remove(index)
                    if not wanted:
                        return
    except (av.FFmpegError, OSError) as error:
        raise BadFile(path, f"cannot be decoded ({error.strerror}). Download it again.") from error
    raise BadFile(
        path,
        f"ends after {decoded:,} frames, but there are masks for frames "
        f"{examples(sorted(wanted))}. It may be truncated: download it again.",
    )
