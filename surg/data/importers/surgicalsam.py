"""SurgicalSAM's layout of either EndoVis year: a folder per sequence."""

from surg.data.importers._endovis import preprocessed_importer
from surg.data.readers.files import PICTURE

# Numbered folders above 0 hold augmented copies.
FILES = (
    r"(?P<part>(?!0*[1-9]\d{0,2}/)[^/]+)(?:/0)?/(?P<kind>images|annotations|binary_annotations)/"
    r"seq_?(?P<sequence>\d+)/(?:[^/]*frame_?)?(?P<frame>\d+)(?:_class(?P<type>\d+))?" + PICTURE
)

IMPORTER = preprocessed_importer("surgicalsam", FILES)
