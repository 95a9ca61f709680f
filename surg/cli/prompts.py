"""`surg prompts`: prints a prompt file to edit."""

from surg.cli.options import DataOption


def prompts(data: DataOption = "phantom") -> None:
    """Print the text prompts for a dataset's classes, as a file for --set prompts.file=FILE."""
    from surg.data.phantom import find_dataset
    from surg.rosis.prompts import PromptSet, default_prompts

    classes = find_dataset(data).classes
    print(PromptSet(default_prompts(classes)).as_yaml(classes[1:]), end="")
