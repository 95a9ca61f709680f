"""Reading the prompt files that a recipe names."""

from collections.abc import Sequence
from pathlib import Path

from surg.pipeline.config import read_yaml, validate
from surg.pipeline.rosis.settings import PromptSettings
from surg.rosis.prompts import PromptFile, Wording, customary


def read_wording(layers: Sequence[PromptSettings], datasets: Sequence[Sequence[str]]) -> Wording:
    """Later layers win. `datasets` holds the classes of each: all that a file may name."""
    files, known = [customary(*datasets)], [name for classes in datasets for name in classes]
    for layer in layers:
        if layer.file:
            files.append(validate(PromptFile, read_yaml(Path(layer.file)), f"{layer.file}: "))
            files[-1].check_classes(known, layer.file)
        files.append(PromptFile(name=layer.name, location=layer.location))
    return Wording(*files)
