"""Lists a prediction's input files and chooses its output paths, which never overwrite an input."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from surg.data.names import fold_case, natural_key
from surg.data.readers.files import IMAGE_SUFFIX, FileTree, check_reachable
from surg.errors import UserError

VIDEO = r"\.(?:mp4|m4v|mov|avi|mkv|webm|mpe?g|wmv|m2?ts|ts|h264)"
OUTPUT_FOLDERS = ("labels", "overlays", "tables")
MARKER_FILE = ".surg-prediction"  # tells our output folders from someone's annotations


@dataclass(frozen=True, slots=True)
class InputFile:
    """A picture or a video to segment."""

    path: Path
    relative_path: str  # within the input folder
    output_name: str  # each output adds its own extension

    @property
    def is_video(self) -> bool:
        return _is_video(self.path)


@dataclass(frozen=True)
class PredictionJob:
    """The files to segment, and where the results go."""

    inputs: list[InputFile]
    labels: Path
    overlays: Path
    table: Path

    def label_map_path(self, source: InputFile, frame_index: int | None) -> Path:
        """Return the path of a label map. `frame_index` is None for a picture."""
        if frame_index is None:
            return self.labels / f"{source.output_name}.png"
        return self.labels / f"{source.output_name}/{frame_index:06}.png"

    def overlay_path(self, source: InputFile) -> Path:
        extension = "mp4" if source.is_video else "jpg"
        return self.overlays / f"{source.output_name}.{extension}"


def plan_prediction(source: Path, out: Path) -> PredictionJob:
    """Return the job for a picture, a video or a folder of them. Nothing is written yet."""
    check_reachable(source, "Give a picture, a video, or a folder of them.")
    output_folders = _check_output_folders(out)
    root, paths = _find_inputs(source, [folder.resolve() for folder in output_folders])
    labels, overlays, tables = output_folders
    table_name = source.resolve().name if source.is_dir() else source.stem
    table = tables / f"{table_name or 'frames'}.csv"
    return PredictionJob(_name_outputs(root, paths), labels, overlays, table)


def create_output_folders(out: Path) -> None:
    """Create the output folders in `out`, and mark them as ours."""
    try:
        for folder in _check_output_folders(out):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / MARKER_FILE).touch()
    except OSError as error:
        raise UserError(
            f"Cannot write to {out}: {error.strerror}. Choose another --out."
        ) from error


def _is_video(path: Path) -> bool:
    return re.fullmatch(IMAGE_SUFFIX, path.suffix, re.IGNORECASE) is None


def _check_output_folders(out: Path) -> list[Path]:
    """Return the output folders' paths. Raise UserError if one holds someone else's files."""
    folders = [out / name for name in OUTPUT_FOLDERS]
    for folder in folders:
        is_in_use = any(folder.iterdir()) if folder.is_dir() else folder.exists()
        if is_in_use and not (folder / MARKER_FILE).exists():
            raise UserError(
                f"{folder} exists, and surg predict did not make it. Choose another --out."
            )
    return folders


def _find_inputs(source: Path, output_folders: list[Path]) -> tuple[Path, list[Path]]:
    """Return the input folder and its pictures and videos, without the results of earlier runs."""

    def is_output(path: Path) -> bool:
        real_path = path.resolve()
        return any(real_path.is_relative_to(folder) for folder in output_folders)

    if is_output(source):
        raise UserError(f"{source} lies where the results would go. Choose another --out.")
    if not source.is_dir():
        return source.parent, [source]
    tree = FileTree([source])
    real_root = tree.root.resolve()
    paths = []
    for path, _ in tree.find(f"[^/]*(?:{IMAGE_SUFFIX}|{VIDEO})"):
        if not is_output(path):
            paths.append(path)
        elif path.resolve() != real_root / path.relative_to(tree.root):
            raise UserError(f"{path} links to where the results would go. Choose another --out.")
    if not paths:
        raise UserError(f"{source} holds no pictures (PNG, JPEG, BMP, TIFF, WebP) and no videos.")
    return tree.root, sorted(paths, key=lambda path: natural_key(str(path)))


def _name_outputs(root: Path, paths: list[Path]) -> list[InputFile]:
    """Give each input a unique name for its outputs.

    The name drops the extension, as `surg score` expects, unless two names would then clash.
    """
    relative_paths = [path.relative_to(root) for path in paths]
    stems = [path.with_suffix("").as_posix() for path in relative_paths]
    folders = {parent.as_posix() for path in relative_paths for parent in path.parents}
    stem_counts = Counter(map(fold_case, stems))
    inputs = []
    used_names = set()
    for path, relative_path, stem in zip(paths, relative_paths, stems, strict=True):
        clashes_with_file = stem_counts[fold_case(stem)] > 1
        # A video's label maps go in a folder of its name.
        clashes_with_folder = _is_video(path) and stem in folders
        name = relative_path.as_posix() if clashes_with_file or clashes_with_folder else stem
        # a.PNG and a.png would be one file if the output disk ignores case.
        while fold_case(name) in used_names:
            name += "_"
        used_names.add(fold_case(name))
        inputs.append(InputFile(path, relative_path.as_posix(), name))
    return inputs
