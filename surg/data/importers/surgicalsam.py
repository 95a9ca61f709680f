"""SurgicalSAM's layout of either EndoVis year: a folder per sequence."""

from collections.abc import Iterator

from surg.data.endovis import Typed, read_preprocessed
from surg.data.files import PICTURE, Tree
from surg.data.findings import Findings
from surg.data.source import Importer, Options, Source

# Numbered folders above 0 hold augmented copies.
FILES = (
    r"(?P<part>(?!0*[1-9]\d{0,2}/)[^/]+)(?:/0)?/(?P<kind>images|annotations|binary_annotations)/"
    r"seq_?(?P<sequence>\d+)/(?:[^/]*frame_?)?(?P<frame>\d+)(?:_class(?P<type>\d+))?" + PICTURE
)


def files(tree: Tree) -> Iterator[Typed]:
    return (Typed.of(path, match) for path, match in tree.find(FILES))


def recognises(tree: Tree) -> bool:
    return any(file.kind != "images" for file in files(tree))


def read(tree: Tree, options: Options, findings: Findings) -> list[Source]:
    return read_preprocessed(tree, files(tree), options, findings)


IMPORTER = Importer(name="surgicalsam", recognises=recognises, read=read)
