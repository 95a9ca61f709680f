"""The COCO format: its document, and drawing its shapes into a mask."""

import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, FiniteFloat, ValidationError

from surg.data.findings import BadFile
from surg.data.readers.files import read_text
from surg.data.readers.pictures import MAX_SIDE
from surg.data.run_length import RunLengthMask

# pycocotools' own use of NumPy, which no user can mend.
warnings.filterwarnings("ignore", "__array__ implementation doesn't accept a copy keyword")


class _Part(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, str_strip_whitespace=True)


Side = Annotated[int, Field(gt=0, le=MAX_SIDE)]


class ImageEntry(_Part):
    id: str
    file_name: str
    width: Side
    height: Side
    video_id: str | None = None


class Category(_Part):
    id: int
    name: Annotated[str, Field(min_length=1)]


class Attributes(_Part):
    z_order: int = 0


class Annotation(_Part):
    id: str = "without an id"
    image_id: str
    category_id: int
    segmentation: Any = None  # checked when drawn
    bbox: Annotated[list[FiniteFloat], BeforeValidator(lambda box: box or [])] = []
    attributes: Annotated[
        Attributes, BeforeValidator(lambda given: given if isinstance(given, dict) else {})
    ] = Attributes()

    @property
    def is_outlined(self) -> bool:
        return bool(self.segmentation)


class Document(_Part):
    images: list[ImageEntry]
    annotations: list[Annotation]
    categories: list[Category]


def _compact(item: dict[str, Any]) -> dict[str, Any]:
    """As lists of Python numbers, a large export's shapes would fill the memory."""
    try:
        if isinstance(item.get("counts"), list):
            item["counts"] = np.array(item["counts"], np.int32)
        if isinstance(polygons := item.get("segmentation"), list) and polygons:
            nested = polygons if isinstance(polygons[0], list) else [polygons]
            item["segmentation"] = [np.array(each, float).ravel() for each in nested if each]
    except (TypeError, ValueError, OverflowError):
        return item  # drawing it reports the annotation
    return item


def read_document(path: Path) -> Document:
    try:
        content = json.loads(read_text(path), object_hook=_compact)
    except (ValueError, RecursionError) as error:
        raise BadFile(path, f"is not valid JSON ({error}). Export it again.") from error
    if not isinstance(content, dict):
        raise BadFile(path, "is not COCO: it needs 'images', 'annotations' and 'categories'.")
    try:
        return Document.model_validate(content)
    except ValidationError as error:
        problems = [
            BadFile(path, f"{'.'.join(map(str, each['loc']))}: {each['msg']}.")
            for each in error.errors()
        ]
        raise ExceptionGroup("not COCO", problems) from error


class CocoShape(NamedTuple):
    annotation: Annotation
    place: int  # in the source's classes, or IGNORE


@dataclass(frozen=True, slots=True)
class CocoMask:
    path: Path
    image: ImageEntry
    shapes: Sequence[CocoShape]

    def read(self) -> RunLengthMask:
        height, width = self.image.height, self.image.width
        mask = np.zeros((height, width), np.uint8, order="F")  # COCO runs down the columns
        for annotation, place in self.shapes:
            try:
                np.copyto(mask, place, where=_covered(annotation, height, width))
            except (ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
                raise BadFile(
                    self.path,
                    f"annotation {annotation.id} of {self.image.file_name} has a malformed "
                    f"segmentation ({error}). Draw it again, or delete it.",
                ) from error
        return RunLengthMask.of(mask)


def _covered(annotation: Annotation, height: int, width: int) -> NDArray[np.bool_]:
    from pycocotools import mask as coco_mask

    outline = annotation.segmentation
    if isinstance(outline, dict):
        if list(map(int, outline["size"])) != [height, width]:
            raise ValueError(f"its size {outline['size']} is not the image's, {[height, width]}")
        counts = outline["counts"]
        if isinstance(counts, str):
            encoded = {"size": [height, width], "counts": counts.encode("ascii")}
            covered = coco_mask.decode(encoded)
            if coco_mask.encode(covered)["counts"] != encoded["counts"]:
                raise ValueError("its runs do not add up to the image")
            return np.asarray(covered, bool)
        if counts.sum() != height * width or counts.min() < 0:
            raise ValueError("its runs do not add up to the image")
        return np.repeat(np.arange(len(counts)) % 2 == 1, counts).reshape(width, height).T
    if not outline:
        x, y, across, down = annotation.bbox or (0, 0, width, height)
        outline = [np.array([x, y, x + across, y, x + across, y + down, x, y + down])]
    for polygon in outline:
        if len(polygon) < 6 or len(polygon) % 2:
            raise ValueError("a polygon needs three or more x, y pairs")
        if not (np.abs(polygon) <= 2 * MAX_SIDE).all():
            raise ValueError("a point lies far outside the image")
    parts = coco_mask.frPyObjects([polygon.tolist() for polygon in outline], height, width)
    return np.asarray(coco_mask.decode(coco_mask.merge(parts)), bool)
