"""Imports SurgicalSAM's layout of either EndoVis year, which has a folder per sequence."""

from surg.data.importers._endovis_preprocessed import preprocessed_importer
from surg.data.readers.files import IMAGE_SUFFIX

# Folders numbered from 1 hold augmented copies, so they do not match.
PATTERN = (
    r"(?P<subset>(?!0*[1-9]\d{0,2}/)[^/]+)(?:/0)?/(?P<kind>images|annotations|binary_annotations)/"
    r"seq_?(?P<sequence>\d+)/(?:[^/]*frame_?)?(?P<frame>\d+)(?:_class(?P<type>\d+))?" + IMAGE_SUFFIX
)

IMPORTER = preprocessed_importer("surgicalsam", PATTERN)
