"""ISINet's layout of either EndoVis year, and the resized 2017 copy, which differs in names."""

from collections.abc import Iterator

from surg.data.endovis import Typed, read_preprocessed
from surg.data.files import PICTURE, Tree
from surg.data.findings import Findings
from surg.data.source import Importer, Options, Source

FILES = (
    r"(?P<part>[^/]+)/(?P<kind>images?|label|annotations|binary_annotations)/(?:instrument/)?"
    r"seq_?(?P<sequence>\d+)_frame(?P<frame>\d+)(?:_class(?P<type>\d+)(?:_inst\d+)?)?" + PICTURE
)


def files(tree: Tree) -> Iterator[Typed]:
    return (Typed.of(path, match) for path, match in tree.find(FILES))


def recognises(tree: Tree) -> bool:
    return any(file.kind != "images" for file in files(tree))


def read(tree: Tree, options: Options, findings: Findings) -> list[Source]:
    return read_preprocessed(tree, files(tree), options, findings)


IMPORTER = Importer(name="isinet", recognises=recognises, read=read)
