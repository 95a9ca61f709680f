"""Imports ISINet's layout of either EndoVis year, and the similar resized copy of 2017."""

from surg.data.importers._endovis_preprocessed import preprocessed_importer
from surg.data.readers.files import IMAGE_SUFFIX

PATTERN = (
    r"(?P<subset>[^/]+)/(?P<kind>images?|label|annotations|binary_annotations)/(?:instrument/)?"
    r"seq_?(?P<sequence>\d+)_frame(?P<frame>\d+)(?:_class(?P<type>\d+)(?:_inst\d+)?)?"
    + IMAGE_SUFFIX
)

IMPORTER = preprocessed_importer("isinet", PATTERN)
