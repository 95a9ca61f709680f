"""Imports SAR-RARP50: videos of prostatectomy, with masks that are named by frame index."""

from collections import Counter
from pathlib import Path

from surg.data.checks.duplicates import unique_files
from surg.data.checks.findings import Findings, counted
from surg.data.checks.mask_values import Legend
from surg.data.readers.classes import BACKGROUND
from surg.data.readers.files import IMAGE_SUFFIX, FileTree
from surg.data.readers.masks import MaskFile
from surg.data.source import DataSource, Importer, Options, Sample

CLASSES = (
    BACKGROUND,
    "Clasper",
    "Wrist",
    "Shaft",
    "Suturing Needle",
    "Thread",
    "Suction Tool",
    "Needle Holder",
    "Clamps",
    "Catheter",
)
LEGEND = Legend({number: number for number in range(len(CLASSES))})
FIRST_TEST_OPERATION = 41
OPERATIONS = [f"video_{operation:02}" for operation in range(1, 51)]
FOLDER = r"(?P<folder>video_\d+(?:_\d+)?)"  # four operations come in two parts
MASKS = rf"{FOLDER}/segmentation/(?P<index>\d+){IMAGE_SUFFIX}"
EXTRACTED_FRAMES = rf"{FOLDER}/rgb/(?P<index>\d+){IMAGE_SUFFIX}"
VIDEOS = rf"{FOLDER}/video_left\.(?:avi|mp4)"


def _find_files(tree: FileTree, pattern: str, findings: Findings) -> dict[tuple[str, int], Path]:
    """Return the matching files, by folder and frame index."""
    files = [
        ((match["folder"].lower(), int(match["index"])), path) for path, match in tree.find(pattern)
    ]
    return unique_files(files, findings)


def recognises(tree: FileTree) -> bool:
    return tree.has(MASKS) or tree.has(VIDEOS)


def read(tree: FileTree, options: Options, findings: Findings) -> list[DataSource]:
    video_files = [(match["folder"].lower(), path) for path, match in tree.find(VIDEOS)]
    videos = unique_files(video_files, findings)
    masks = _find_files(tree, MASKS, findings)
    extracted = _find_files(tree, EXTRACTED_FRAMES, findings)
    findings.frames_without_mask += [str(extracted[key]) for key in extracted if key not in masks]
    for folder in sorted(videos.keys() - {folder for folder, _ in masks}):
        findings.note(f"Skipped {videos[folder]}, which has no masks.")

    samples = []
    masks_without_frame: Counter[Path] = Counter()  # by the video's folder
    for (folder, index), mask in masks.items():
        image = videos.get(folder) or extracted.get((folder, index))
        if image is None:
            masks_without_frame[mask.parents[1]] += 1
            continue
        operation = int(folder.split("_")[1])
        sample = Sample(
            name=f"{folder}/{index:09}",
            video=f"video_{operation:02}",
            image=image,
            frame_index=index if folder in videos else None,
            mask=MaskFile(mask, LEGEND),
            split="test" if operation >= FIRST_TEST_OPERATION else "train",
        )
        samples.append(sample)
    for path, count in masks_without_frame.items():
        findings.problem(
            path, f"has no video_left.avi, nor frames in rgb/ for {counted(count, 'mask')}. Add it."
        )
    source = DataSource(
        name="sar-rarp50", classes=CLASSES, samples=samples, published_videos=OPERATIONS
    )
    return [source]


IMPORTER = Importer(name="sar-rarp50", recognises=recognises, read=read)
