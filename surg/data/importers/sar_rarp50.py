"""SAR-RARP50: videos of prostatectomy, with masks named for the frames that they label."""

from pathlib import Path

from surg.data.checks.duplicates import unique_files
from surg.data.checks.mask_values import Legend
from surg.data.findings import Findings, counted
from surg.data.readers.classes import BACKGROUND
from surg.data.readers.files import PICTURE, Tree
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
FOLDER = r"(video_\d+(?:_\d+)?)"  # four operations come in two parts
MASKS = rf"{FOLDER}/segmentation/(\d+){PICTURE}"
VIDEOS = rf"{FOLDER}/video_left\.(?:avi|mp4)"


def read(tree: Tree, options: Options, findings: Findings) -> list[DataSource]:
    def numbered(ending: str) -> dict[tuple[str, int], Path]:
        return unique_files(
            (((m[1].lower(), int(m[2])), p) for p, m in tree.find(ending)), findings
        )

    videos = unique_files(((match[1].lower(), path) for path, match in tree.find(VIDEOS)), findings)
    masks, extracted = numbered(MASKS), numbered(rf"{FOLDER}/rgb/(\d+){PICTURE}")
    findings.frames_without_mask += [
        str(path) for key, path in extracted.items() if key not in masks
    ]
    for folder in sorted(videos.keys() - {folder for folder, _ in masks}):
        findings.note(f"Skipped {videos[folder]}, which has no masks.")

    samples = []
    frameless: dict[Path, int] = {}
    for (folder, index), mask in masks.items():
        image = videos.get(folder) or extracted.get((folder, index))
        if image is None:
            frameless[mask.parents[1]] = frameless.get(mask.parents[1], 0) + 1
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
    for path, number in frameless.items():
        findings.problem(
            path,
            f"has no video_left.avi, nor frames in rgb/ for {counted(number, 'mask')}. Add it.",
        )
    return [
        DataSource(name="sar-rarp50", classes=CLASSES, samples=samples, published_videos=OPERATIONS)
    ]


IMPORTER = Importer(
    name="sar-rarp50", recognises=lambda tree: tree.has(MASKS) or tree.has(VIDEOS), read=read
)
