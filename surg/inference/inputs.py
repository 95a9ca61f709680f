"""What a prediction reads and where it writes, settled before any work. It overwrites no input."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from surg.data.names import fold_case, natural_key
from surg.data.readers.files import PICTURE, Tree, check_reachable
from surg.errors import UserError

VIDEO = r"\.(?:mp4|m4v|mov|avi|mkv|webm|mpe?g|wmv|m2?ts|ts|h264)"
OUTPUT_FOLDERS = ("labels", "overlays", "tables")
MARKER = ".surg-prediction"  # in each of those: it holds results, and not someone's annotations


@dataclass(frozen=True, slots=True)
class Input:
    path: Path
    shown: str  # its path within the input folder
    name: str  # that of its outputs, which add an extension

    @property
    def is_video(self) -> bool:
        return re.fullmatch(PICTURE, self.path.suffix, re.IGNORECASE) is None


@dataclass(frozen=True)
class PredictionJob:
    inputs: list[Input]
    labels: Path
    overlays: Path
    table: Path

    def label_map(self, source: Input, frame: int | None) -> Path:
        name = source.name if frame is None else f"{source.name}/{frame:06}"
        return self.labels / f"{name}.png"

    def overlay(self, source: Input) -> Path:
        return self.overlays / f"{source.name}.{'mp4' if source.is_video else 'jpg'}"


def _output_folders(out: Path) -> list[Path]:
    folders = [out / name for name in OUTPUT_FOLDERS]
    for folder in folders:
        taken = any(folder.iterdir()) if folder.is_dir() else folder.exists()
        if taken and not (folder / MARKER).exists():
            raise UserError(
                f"{folder} exists, and surg predict did not make it. Choose another --out."
            )
    return folders


def claim_folders(out: Path) -> None:
    try:
        for folder in _output_folders(out):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / MARKER).touch()
    except OSError as error:
        raise UserError(
            f"Cannot write to {out}: {error.strerror}. Choose another --out."
        ) from error


def plan_prediction(source: Path, out: Path) -> PredictionJob:
    check_reachable(source, "Give a picture, a video, or a folder of them.")
    labels, overlays, tables = folders = _output_folders(out)
    root, paths = _list(source, [folder.resolve() for folder in folders])
    stem = source.resolve().name if source.is_dir() else source.stem
    return PredictionJob(_named(root, paths), labels, overlays, tables / f"{stem or 'frames'}.csv")


def _list(source: Path, outputs: list[Path]) -> tuple[Path, list[Path]]:
    def is_output(path: Path) -> bool:
        real = path.resolve()
        return any(real.is_relative_to(folder) for folder in outputs)

    if is_output(source):
        raise UserError(f"{source} lies where the results would go. Choose another --out.")
    if not source.is_dir():
        return source.parent, [source]
    tree = Tree([source])
    root, paths = tree.root.resolve(), []
    for path, _ in tree.find(f"[^/]*(?:{PICTURE}|{VIDEO})"):
        if not is_output(path):
            paths.append(path)
        elif path.resolve() != root / path.relative_to(tree.root):  # not just an earlier result
            raise UserError(f"{path} links to where the results would go. Choose another --out.")
    if not paths:
        raise UserError(f"{source} holds no pictures (PNG, JPEG, BMP, TIFF, WebP) and no videos.")
    return tree.root, sorted(paths, key=lambda path: natural_key(str(path)))


def _named(root: Path, paths: list[Path]) -> list[Input]:
    """Outputs drop the extension, as `surg score` expects, unless that makes two names one."""
    relative = [path.relative_to(root) for path in paths]
    stems = [path.with_suffix("").as_posix() for path in relative]
    folders = {parent.as_posix() for path in relative for parent in path.parents}
    uses = Counter(map(fold_case, stems))
    inputs, taken = [], set[str]()
    for path, shown, stem in zip(paths, map(Path.as_posix, relative), stems, strict=True):
        # A video's label maps fill a folder of its name.
        clashes = uses[fold_case(stem)] > 1 or (
            Input(path, shown, stem).is_video and stem in folders
        )
        name = shown if clashes else stem
        while (
            fold_case(name) in taken
        ):  # a.PNG beside a.png, on their way to a disk that ignores case
            name += "_"
        taken.add(fold_case(name))
        inputs.append(Input(path, shown, name))
    return inputs
