"""Telling each frame's video from its path, for formats that do not state one.

Joining two videos costs only a coarser split, while parting one leaks near copies between splits.
So where a name allows several groupings, the coarser one is taken.
"""

import re
from collections.abc import Sequence
from os.path import commonprefix
from pathlib import PurePosixPath
from typing import NamedTuple

from surg.data.findings import BadFile, Findings, counted
from surg.data.names import clean, fold_case
from surg.data.readers.tables import parse_whole_number
from surg.data.source import Options, Sample
from surg.data.splits.stated import split_named
from surg.errors import UserError

VIDEO_WORD = re.compile(
    r"(?i)op|operation|case|pat|patient|procedure|surgery|vid|video|seq|sequence"
)
FRAME_WORD = re.compile(r"(?i)f|frm|.*frame")
PICTURE_WORD = re.compile(r"(?i)img|image|")
# The cameras of a stereo pair, and what Roboflow appends to each copy of a frame.
SAME_SCENE = re.compile(
    r"(?i)[ _.-]*(?<![a-z])(?:left|right|cam(?:era)?[ _-]?\d)(?![a-z\d])|_[a-z]+\.rf\.\w+$"
)
DATE = r"(?:19|20)\d\d(?P<dash>[-_.]?)[01]\d(?P=dash)[0-3]\d(?!\d)"
HASH = r"(?<![a-z\d])(?:[a-f\d]{8}(?:-[a-f\d]{4}){3}-[a-f\d]{12}|[a-f\d]{8,})(?![a-z\d])"
NUMBER = re.compile(
    rf"(?i)(?:(?<![a-z])(?P<word>[a-z]+?)(?P<gap>[ _.-]*))??(?P<value>(?P<date>{DATE})|{HASH}|\d+)"
)
SEPARATORS = " _.-("
USUAL_VIDEO_DIGITS = 3


class Number(NamedTuple):
    """A number in a name. A date or a hash counts as one."""

    value: str
    word: str  # just before it
    joined: bool  # to that word, as in `op12`
    is_date: bool
    span: tuple[int, int]  # with the word

    @property
    def role(self) -> str | None:
        if VIDEO_WORD.fullmatch(self.word):
            return "video"
        return "frame" if FRAME_WORD.fullmatch(self.word) else None


def _numbers(name: str) -> list[Number]:
    return [
        Number(m["value"], m["word"] or "", m["gap"] == "", bool(m["date"]), m.span())
        for m in NUMBER.finditer(name)
    ]


def tell_videos(samples: Sequence[Sample], options: Options, findings: Findings) -> None:
    if not samples:
        return
    if options.video_pattern:
        _match_videos(samples, options.video_pattern, findings)
        return
    paths = [
        PurePosixPath(SAME_SCENE.sub("", s.name.rpartition(".")[0] or s.name)) for s in samples
    ]
    folders = [[part for part in path.parent.parts if not split_named(part)] for path in paths]
    names = [path.name for path in paths]
    folder_count = len(set(map(tuple, folders)))
    if folder_count == len(names) > 1 and len(set(names)) == 1 and not _numbers(names[0]):
        # A folder for each frame, as in `op12_0450/img.png`.
        names, folder_count = ["".join(folder[-1:]) for folder in folders], 1
    if folder_count > 1:
        told_by, videos = "folders", _by_folder(samples, folders, names)
    else:
        told_by, videos = "files", _by_name(samples, names)
    if len(set(videos)) == 1 and not _numbers(videos[0]):
        videos = [sample.split or "video" for sample in samples]
        how = "The file names do not tell the videos, so the frames are kept together."
    else:
        videos = one_spelling([video or "video" for video in videos])
        how = (
            f"Told {counted(len(set(videos)), 'video')} from the names of {told_by}: "
            f"{samples[0].name} is in '{videos[0]}'."
        )
    findings.note(f"{how} If that is wrong, give --video-pattern; '(.*)' suits unrelated stills.")
    for sample, video in zip(samples, videos, strict=True):
        sample.video = video


def one_spelling(videos: Sequence[str]) -> list[str]:
    """'Case 7' and 'case_07', or '7' and '7.0', are one video, which must not span two splits."""

    def key(video: str) -> tuple[str, ...]:
        number = parse_whole_number(video)
        parts = re.findall(
            r"\d+|[^\d\s_-]+", fold_case(clean(video)) if number is None else str(number)
        )
        return tuple(part.lstrip("0") for part in parts)

    spellings: dict[tuple[str, ...], str] = {}
    chosen = {v: spellings.setdefault(key(v), clean(v)) for v in dict.fromkeys(videos)}
    return [chosen[video] for video in videos]


def _video_named(name: str) -> str | None:
    named = (number for number in _numbers(name) if number.role == "video")
    return next((fold_case(name[slice(*number.span)]) for number in named), None)


def _by_folder(samples: Sequence[Sample], folders: list[list[str]], names: list[str]) -> list[str]:
    shared = len(commonprefix(folders))  # noqa: RUF071  (these are lists of parts)
    videos: list[str] = []
    homes: dict[str, str] = {}
    for sample, parts, name in zip(samples, folders, names, strict=True):
        # Folders below a video's own hold its clips.
        depth = next((n + 1 for n in range(shared, len(parts)) if _video_named(parts[n])), None)
        videos.append("/".join(parts[:depth]))
        named = depth is None and len(_numbers(name)) > 1 and _video_named(name)
        if named and homes.setdefault(named, videos[-1]) != videos[-1]:
            raise BadFile(
                sample.image,
                f"may belong to the video of its folder, '{videos[-1]}', or to '{named}', which "
                f"also has frames in '{homes[named]}'. Give --video-pattern: '(.*)/' for the "
                r"folder, or one such as '(op\d+)[^/]*$' for the name.",
            )
    return videos


def _by_name(samples: Sequence[Sample], names: list[str]) -> list[str]:
    numbers = [_numbers(name) for name in names]
    alike: dict[tuple[str | None, ...], list[int]] = {}
    for row, each in enumerate(numbers):
        alike.setdefault(tuple(number.role for number in each), []).append(row)
    videos = [""] * len(names)
    for roles, rows in alike.items():
        if not roles:
            continue
        columns = list(zip(*(numbers[row] for row in rows), strict=True))
        frame, video = _frame_and_video(roles, [_distinct(column) > 1 for column in columns])
        if video is not None and _may_count_frames(columns, video):
            raise BadFile(
                samples[rows[0]].image,
                f"does not tell whether {columns[video][0].value} or {columns[frame][0].value} "
                r"numbers its video. Give --video-pattern: '(\d+)[^/]*$' for the name's first "
                r"number, '(\d+)\D*$' for its last, or '(.*)' for unrelated stills.",
            )
        for row in rows:
            videos[row] = _video_in(names[row], numbers[row], frame, video)
    return videos


def _distinct(column: Sequence[Number]) -> int:
    return len({number.value for number in column})


def _frame_and_video(roles: Sequence[str | None], varies: Sequence[bool]) -> tuple[int, int | None]:
    """The places of the frame's number and of the video's, among names of one form."""
    places = range(len(roles))
    # The one called a frame; failing that, the last that varies and is not called a video.
    frame = max(places, key=lambda n: (roles[n] == "frame", roles[n] != "video", varies[n], n))
    others = [place for place in places if place != frame]
    candidates = [
        *(place for place in others if roles[place] == "video"),
        *(place for place in others if varies[place]),
        *(place for place in others if place > frame and roles[frame] == "frame"),
    ]
    return frame, next(iter(candidates), None)


def _may_count_frames(columns: Sequence[Sequence[Number]], place: int) -> bool:
    """Whether the number taken for the video's looks more like a frame counter than the others."""
    own, others = columns[place], [*columns[:place], *columns[place + 1 :]]
    frame_follows = any(column[0].role == "frame" for column in columns[place + 1 :])
    if _distinct(own) == 1 or own[0].is_date or frame_follows:
        return False
    rest = [number for column in others for number in column]
    rest_distinct = len({tuple(n.value for n in row) for row in zip(*others, strict=True)})
    if own[0].joined:
        named = not PICTURE_WORD.fullmatch(own[0].word)
    else:
        named = own[0].role == "video" and rest_distinct > 1
    # Frame counters are padded to more digits than videos are, and take more values.
    if _padded_width(own) > max(_width(rest), USUAL_VIDEO_DIGITS if named else 0):
        return True
    if named or _padded_width(rest) > _width(own):
        return False
    return (_distinct(own), _width(own)) > (rest_distinct, _width(rest))


def _width(numbers: Sequence[Number]) -> int:
    return max((len(number.value) for number in numbers), default=0)


def _padded_width(numbers: Sequence[Number]) -> int:
    return _width([number for number in numbers if number.value.startswith("0")])


def _video_in(name: str, numbers: Sequence[Number], frame: int, video: int | None) -> str:
    """The name up to the video's number or, without one, up to the frame's."""
    if video is None:
        counter = numbers[frame]
        labelled = counter.word.lower() in ("frame", "img", "image")
        stop = counter.span[0] if labelled else counter.span[1] - len(counter.value)
        return name[:stop].strip(SEPARATORS)
    start, stop = numbers[video].span
    # Any other number before the video's may differ between its frames.
    keeps_start = all(number.is_date for number in numbers[:video])
    return name[0 if keeps_start else start : stop].strip(SEPARATORS)


def _match_videos(samples: Sequence[Sample], text: str, findings: Findings) -> None:
    try:
        pattern = re.compile(text)
    except re.error as error:
        raise UserError(f"--video-pattern {text!r} is no regular expression: {error}.") from error
    for sample in samples:
        match = pattern.search(sample.name)
        sample.video = (match[min(1, pattern.groups)] or "") if match else ""
        if not sample.video:
            findings.problem(sample.image, f"--video-pattern finds no video in '{sample.name}'.")
