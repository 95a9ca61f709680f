"""Infers each frame's video from its path, for formats that do not give one.

Joining two videos only makes the split coarser, but dividing one leaks near copies between
splits. So where a name allows several groupings, the coarser one is taken.
"""

import re
from collections.abc import Sequence
from os.path import commonprefix
from pathlib import PurePosixPath
from typing import NamedTuple

from surg.data.checks.findings import BadFile, Findings, counted
from surg.data.names import clean_name, fold_case
from surg.data.readers.tables import parse_whole_number
from surg.data.source import Options, Sample
from surg.data.splits.split_names import parse_split
from surg.errors import UserError

VIDEO_WORD = re.compile(
    r"(?i)op|operation|case|pat|patient|procedure|surgery|vid|video|seq|sequence"
)
FRAME_WORD = re.compile(r"(?i)f|frm|.*frame")
IMAGE_WORD = re.compile(r"(?i)img|image|")
# Marks other views of one frame: the cameras of a stereo pair, and Roboflow's augmented copies.
VIEW_MARKER = re.compile(
    r"(?i)[ _.-]*(?<![a-z])(?:left|right|cam(?:era)?[ _-]?\d)(?![a-z\d])|_[a-z]+\.rf\.\w+$"
)
DATE = r"(?:19|20)\d\d(?P<dash>[-_.]?)[01]\d(?P=dash)[0-3]\d(?!\d)"
HASH = r"(?<![a-z\d])(?:[a-f\d]{8}(?:-[a-f\d]{4}){3}-[a-f\d]{12}|[a-f\d]{8,})(?![a-z\d])"
NUMBER = re.compile(
    rf"(?i)(?:(?<![a-z])(?P<word>[a-z]+?)(?P<gap>[ _.-]*))??(?P<value>(?P<date>{DATE})|{HASH}|\d+)"
)
SEPARATORS = " _.-("
USUAL_VIDEO_DIGITS = 3


class NumberInName(NamedTuple):
    """A number in a file or folder name. A date or a hash counts as one number."""

    value: str
    word: str  # the word just before it
    touches_word: bool  # as in `op12`, and unlike `op_12`
    is_date: bool
    span: tuple[int, int]  # including the word

    @property
    def role(self) -> str | None:
        """Return 'video' or 'frame' if the word says what the number counts."""
        if VIDEO_WORD.fullmatch(self.word):
            return "video"
        return "frame" if FRAME_WORD.fullmatch(self.word) else None


def _find_numbers(name: str) -> list[NumberInName]:
    return [
        NumberInName(
            value=match["value"],
            word=match["word"] or "",
            touches_word=match["gap"] == "",
            is_date=bool(match["date"]),
            span=match.span(),
        )
        for match in NUMBER.finditer(name)
    ]


def infer_videos(samples: Sequence[Sample], options: Options, findings: Findings) -> None:
    """Set each sample's video from its name, and add a note that says how.

    Raises:
        BadFile: The names are ambiguous, and there is no --video-pattern.
    """
    if not samples:
        return
    if options.video_pattern:
        _apply_video_pattern(samples, options.video_pattern, findings)
        return
    stems = [sample.name.rpartition(".")[0] or sample.name for sample in samples]
    paths = [PurePosixPath(VIEW_MARKER.sub("", stem)) for stem in stems]
    folders = [[part for part in path.parent.parts if not parse_split(part)] for path in paths]
    names = [path.name for path in paths]
    folder_count = len(set(map(tuple, folders)))
    is_one_name = len(set(names)) == 1 and not _find_numbers(names[0])
    if is_one_name and folder_count == len(names) > 1:
        # Each frame has a folder, as in `op12_0450/img.png`, so that is the frame's name.
        names = [parts[-1] if parts else "" for parts in folders]
        folder_count = 1
    if folder_count > 1:
        inferred_from, videos = "folders", _videos_from_folders(samples, folders, names)
    else:
        inferred_from, videos = "files", _videos_from_names(samples, names)
    if len(set(videos)) == 1 and not _find_numbers(videos[0]):
        videos = [sample.split or "video" for sample in samples]
        note = "The file names do not identify videos, so the frames are kept together."
    else:
        videos = unify_spellings([video or "video" for video in videos])
        note = (
            f"Inferred {counted(len(set(videos)), 'video')} from the names of {inferred_from}: "
            f"{samples[0].name} is in '{videos[0]}'."
        )
    findings.note(f"{note} If that is wrong, give --video-pattern; '(.*)' suits unrelated stills.")
    for sample, video in zip(samples, videos, strict=True):
        sample.video = video


def unify_spellings(videos: Sequence[str]) -> list[str]:
    """Replace each video's name with its first spelling, so that it cannot span two splits.

    'Case 7' and 'case_07' are one video, and so are '7' and '7.0'.
    """
    first_spellings: dict[tuple[str, ...], str] = {}
    replacements = {}
    for video in dict.fromkeys(videos):
        number = parse_whole_number(video)
        text = fold_case(clean_name(video)) if number is None else str(number)
        key = tuple(part.lstrip("0") for part in re.findall(r"\d+|[^\d\s_-]+", text))
        replacements[video] = first_spellings.setdefault(key, clean_name(video))
    return [replacements[video] for video in videos]


def _explicit_video(name: str) -> str | None:
    """Return the first part of a name that calls itself a video, such as `op12`."""
    for number in _find_numbers(name):
        if number.role == "video":
            start, stop = number.span
            return fold_case(name[start:stop])
    return None


def _videos_from_folders(
    samples: Sequence[Sample], folders: list[list[str]], names: list[str]
) -> list[str]:
    shared_depth = len(commonprefix(folders))  # noqa: RUF071  (these are lists of parts)
    videos = []
    first_folders: dict[str, str] = {}  # of each video that a file name mentions
    for sample, parts, name in zip(samples, folders, names, strict=True):
        depths = range(shared_depth, len(parts))
        video_depth = next((depth for depth in depths if _explicit_video(parts[depth])), None)
        if video_depth is not None:  # any folders below this one hold the video's clips
            videos.append("/".join(parts[: video_depth + 1]))
            continue
        folder = "/".join(parts)
        videos.append(folder)
        mentioned = _explicit_video(name) if len(_find_numbers(name)) > 1 else None
        if mentioned and first_folders.setdefault(mentioned, folder) != folder:
            raise BadFile(
                sample.image,
                f"may belong to the video of its folder, '{folder}', or to '{mentioned}', which "
                f"also has frames in '{first_folders[mentioned]}'. Give --video-pattern: '(.*)/' "
                r"for the folder, or one such as '(op\d+)[^/]*$' for the name.",
            )
    return videos


def _videos_from_names(samples: Sequence[Sample], names: list[str]) -> list[str]:
    numbers = [_find_numbers(name) for name in names]
    # Names of the same form are compared with each other, with a column for each of their numbers.
    rows_by_form: dict[tuple[str | None, ...], list[int]] = {}
    for row in range(len(names)):
        roles = tuple(number.role for number in numbers[row])
        rows_by_form.setdefault(roles, []).append(row)
    videos = [""] * len(names)
    for roles, rows in rows_by_form.items():
        if not roles:
            continue
        columns = list(zip(*(numbers[row] for row in rows), strict=True))
        varies = [_count_distinct(column) > 1 for column in columns]
        frame_column, video_column = _choose_columns(roles, varies)
        if video_column is not None and _looks_like_frame_counter(columns, video_column):
            first = numbers[rows[0]]
            raise BadFile(
                samples[rows[0]].image,
                f"does not tell whether {first[video_column].value} or {first[frame_column].value} "
                r"numbers its video. Give --video-pattern: '(\d+)[^/]*$' for the name's first "
                r"number, '(\d+)\D*$' for its last, or '(.*)' for unrelated stills.",
            )
        for row in rows:
            videos[row] = _video_part(names[row], numbers[row], frame_column, video_column)
    return videos


def _choose_columns(roles: Sequence[str | None], varies: Sequence[bool]) -> tuple[int, int | None]:
    """Return which number of a name counts frames, and which counts videos, if any does."""
    columns = range(len(roles))
    # The one that is called a frame, or else the last that varies and is not called a video.
    frame = max(columns, key=lambda i: (roles[i] == "frame", roles[i] != "video", varies[i], i))
    others = [column for column in columns if column != frame]
    candidates = [
        *(column for column in others if roles[column] == "video"),
        *(column for column in others if varies[column]),
        *(column for column in others if column > frame and roles[frame] == "frame"),
    ]
    return frame, candidates[0] if candidates else None


def _looks_like_frame_counter(columns: Sequence[Sequence[NumberInName]], index: int) -> bool:
    """Return whether the column that was chosen for videos more likely counts frames."""
    chosen = columns[index]
    first = chosen[0]
    frame_follows = any(column[0].role == "frame" for column in columns[index + 1 :])
    if _count_distinct(chosen) == 1 or first.is_date or frame_follows:
        return False
    other_columns = [*columns[:index], *columns[index + 1 :]]
    others = [number for column in other_columns for number in column]
    other_rows = zip(*other_columns, strict=True)
    others_distinct = len({tuple(number.value for number in row) for row in other_rows})
    if first.touches_word:
        has_video_prefix = not IMAGE_WORD.fullmatch(first.word)
    else:
        has_video_prefix = first.role == "video" and others_distinct > 1
    # Frame counters are padded to more digits than video numbers are, and take more values.
    usual_width = USUAL_VIDEO_DIGITS if has_video_prefix else 0
    if _max_padded_width(chosen) > max(_max_width(others), usual_width):
        return True
    if has_video_prefix or _max_padded_width(others) > _max_width(chosen):
        return False
    return (_count_distinct(chosen), _max_width(chosen)) > (others_distinct, _max_width(others))


def _count_distinct(numbers: Sequence[NumberInName]) -> int:
    return len({number.value for number in numbers})


def _max_width(numbers: Sequence[NumberInName]) -> int:
    return max((len(number.value) for number in numbers), default=0)


def _max_padded_width(numbers: Sequence[NumberInName]) -> int:
    return _max_width([number for number in numbers if number.value.startswith("0")])


def _video_part(
    name: str, numbers: Sequence[NumberInName], frame_column: int, video_column: int | None
) -> str:
    """Return the name up to and including the video's number, or else up to the frame's."""
    if video_column is None:
        counter = numbers[frame_column]
        word_start, end = counter.span
        drop_word = counter.word.lower() in ("frame", "img", "image")
        stop = word_start if drop_word else end - len(counter.value)
        return name[:stop].strip(SEPARATORS)
    start, stop = numbers[video_column].span
    # Earlier numbers are left out, since they may differ between a video's frames. Dates do not.
    if all(number.is_date for number in numbers[:video_column]):
        start = 0
    return name[start:stop].strip(SEPARATORS)


def _apply_video_pattern(samples: Sequence[Sample], text: str, findings: Findings) -> None:
    try:
        pattern = re.compile(text)
    except re.error as error:
        raise UserError(
            f"--video-pattern {text!r} is not a regular expression: {error}."
        ) from error
    group = 1 if pattern.groups else 0
    for sample in samples:
        match = pattern.search(sample.name)
        sample.video = (match[group] or "") if match else ""
        if not sample.video:
            findings.problem(sample.image, f"--video-pattern finds no video in '{sample.name}'.")
