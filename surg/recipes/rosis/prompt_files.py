"""Reading the prompt files that a recipe names."""

from collections.abc import Sequence
from pathlib import Path

from surg.engine.validation import validate
from surg.engine.yaml_files import read_yaml
from surg.recipes.rosis.settings import PromptSettings
from surg.rosis.prompts import PromptFile, PromptSet, default_prompts


def read_wording(layers: Sequence[PromptSettings], datasets: Sequence[Sequence[str]]) -> PromptSet:
    """Later layers win. `datasets` holds the classes of each: all that a file may name."""
    files, known = [default_prompts(*datasets)], [name for classes in datasets for name in classes]
    for layer in layers:
        if layer.file:
            files.append(validate(PromptFile, read_yaml(Path(layer.file)), f"{layer.file}: "))
            files[-1].check_classes(known, layer.file)
        files.append(PromptFile(name=layer.name, location=layer.location))
    return PromptSet(*files)
