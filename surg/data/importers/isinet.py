"""ISINet's layout of either EndoVis year, and the resized 2017 copy, which differs in names."""

from surg.data.importers._endovis import preprocessed_importer
from surg.data.readers.files import PICTURE

FILES = (
    r"(?P<part>[^/]+)/(?P<kind>images?|label|annotations|binary_annotations)/(?:instrument/)?"
    r"seq_?(?P<sequence>\d+)_frame(?P<frame>\d+)(?:_class(?P<type>\d+)(?:_inst\d+)?)?" + PICTURE
)

IMPORTER = preprocessed_importer("isinet", FILES)
