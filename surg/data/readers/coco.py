"""Parses COCO files, and draws their shapes into masks."""

import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, FiniteFloat, ValidationError

from surg.data.checks.findings import BadFile
from surg.data.readers.files import read_text
from surg.data.readers.pictures import MAX_SIDE
from surg.data.store.run_length import RunLengthMask

# This comes from within pycocotools, so no user can fix it.
warnings.filterwarnings("ignore", "__array__ implementation doesn't accept a copy keyword")


class _CocoModel(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, str_strip_whitespace=True)


SideLength = Annotated[int, Field(gt=0, le=MAX_SIDE)]


class CocoImage(_CocoModel):
    id: str
    file_name: str
    width: SideLength
    height: SideLength
    video_id: str | None = None


class CocoCategory(_CocoModel):
    id: int
    name: Annotated[str, Field(min_length=1)]


class CocoAttributes(_CocoModel):
    z_order: int = 0


class CocoAnnotation(_CocoModel):
    id: str = "without an id"
    image_id: str
    category_id: int
    segmentation: Any = None  # checked when drawn
    bbox: Annotated[list[FiniteFloat], BeforeValidator(lambda box: box or [])] = []
    attributes: Annotated[
        CocoAttributes, BeforeValidator(lambda given: given if isinstance(given, dict) else {})
    ] = CocoAttributes()

    @property
    def has_outline(self) -> bool:
        return bool(self.segmentation)


class CocoDocument(_CocoModel):
    images: list[CocoImage]
    annotations: list[CocoAnnotation]
    categories: list[CocoCategory]


def _lists_to_arrays(item: dict[str, Any]) -> dict[str, Any]:
    """Convert a JSON object's runs and polygons to arrays. Lists would fill the memory."""
    try:
        if isinstance(item.get("counts"), list):
            item["counts"] = np.array(item["counts"], np.int32)
        outline = item.get("segmentation")
        if isinstance(outline, list) and outline:
            polygons = outline if isinstance(outline[0], list) else [outline]
            item["segmentation"] = [
                np.array(points, float).ravel() for points in polygons if points
            ]
    except (TypeError, ValueError, OverflowError):
        return item  # the error is reported when the annotation is drawn
    return item


def read_coco(path: Path) -> CocoDocument:
    try:
        content = json.loads(read_text(path), object_hook=_lists_to_arrays)
    except (ValueError, RecursionError) as error:
        raise BadFile(path, f"is not valid JSON ({error}). Export it again.") from error
    if not isinstance(content, dict):
        raise BadFile(path, "is not COCO: it needs 'images', 'annotations' and 'categories'.")
    try:
        return CocoDocument.model_validate(content)
    except ValidationError as error:
        problems = [
            BadFile(path, f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}.")
            for detail in error.errors()
        ]
        raise ExceptionGroup("not COCO", problems) from error


class CocoShape(NamedTuple):
    annotation: CocoAnnotation
    class_index: int  # into the source's classes, or IGNORE


@dataclass(frozen=True, slots=True)
class CocoMask:
    """A mask that is drawn from an image's shapes. Later shapes are on top."""

    path: Path
    image: CocoImage
    shapes: Sequence[CocoShape]

    def read(self) -> RunLengthMask:
        height, width = self.image.height, self.image.width
        mask = np.zeros((height, width), np.uint8, order="F")  # COCO runs down the columns
        for annotation, class_index in self.shapes:
            try:
                np.copyto(mask, class_index, where=_rasterise(annotation, height, width))
            except (ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
                raise BadFile(
                    self.path,
                    f"annotation {annotation.id} of {self.image.file_name} has a malformed "
                    f"segmentation ({error}). Draw it again, or delete it.",
                ) from error
        return RunLengthMask.of(mask)


def _rasterise(annotation: CocoAnnotation, height: int, width: int) -> NDArray[np.bool_]:
    """Return the pixels that an annotation covers, as (H, W)."""
    if isinstance(annotation.segmentation, dict):
        return _rasterise_runs(annotation.segmentation, height, width)
    if annotation.segmentation:
        return _rasterise_polygons(annotation.segmentation, height, width)
    left, top, box_width, box_height = annotation.bbox or (0, 0, width, height)
    right, bottom = left + box_width, top + box_height
    corners = np.array([left, top, right, top, right, bottom, left, bottom])
    return _rasterise_polygons([corners], height, width)


def _rasterise_runs(runs: dict[str, Any], height: int, width: int) -> NDArray[np.bool_]:
    from pycocotools import mask as coco_mask

    if list(map(int, runs["size"])) != [height, width]:
        raise ValueError(f"its size {runs['size']} is not the image's, {[height, width]}")
    counts = runs["counts"]
    if isinstance(counts, str):
        compressed = {"size": [height, width], "counts": counts.encode("ascii")}
        covered = coco_mask.decode(compressed)
        if coco_mask.encode(covered)["counts"] != compressed["counts"]:
            raise ValueError("its runs do not add up to the image")
        return np.asarray(covered, bool)
    if counts.sum() != height * width or counts.min() < 0:
        raise ValueError("its runs do not add up to the image")
    is_foreground = np.arange(len(counts)) % 2 == 1  # runs alternate, starting with background
    return np.repeat(is_foreground, counts).reshape(width, height).T


def _rasterise_polygons(
    polygons: Sequence[NDArray[Any]], height: int, width: int
) -> NDArray[np.bool_]:
    from pycocotools import mask as coco_mask

    for polygon in polygons:
        if len(polygon) < 6 or len(polygon) % 2:
            raise ValueError("a polygon needs three or more x, y pairs")
        if not (np.abs(polygon) <= 2 * MAX_SIDE).all():
            raise ValueError("a point lies far outside the image")
    parts = coco_mask.frPyObjects([polygon.tolist() for polygon in polygons], height, width)
    return np.asarray(coco_mask.decode(coco_mask.merge(parts)), bool)
