"""`surg prompts`: prints a prompt file to edit."""

from surg.cli.options import DataOption


def prompts(data: DataOption = "phantom") -> None:
    """Print the text prompts for a dataset's classes, as a file for --set prompts.file=FILE."""
    from surg.data.phantom import find_dataset
    from surg.rosis.prompts import default_prompts_yaml

    print(default_prompts_yaml(find_dataset(data).classes), end="")
