"""The shell command that runs a trial's recipe again."""

import json
import shlex
from contextlib import suppress

from surg.engine.dotted_keys import Values, parse_assignments
from surg.errors import UserError
from surg.pipeline.loading import build_recipe, recipe_class, recipe_values
from surg.search.space import canonical


def rebuild_command(pipeline: str, data: str, values: Values) -> str:
    """`surg run`, with the nearest preset and a `--set` for each value that differs from it."""

    def changes_to(preset: Values) -> Values:
        implied = recipe_values(build_recipe(pipeline, preset))
        return {
            key: value
            for key, value in values.items()
            if key not in implied or canonical(implied[key]) != canonical(value)
        }

    options = {name: changes_to(preset) for name, preset in recipe_class(pipeline).presets.items()}
    nearest = min(options, key=lambda name: len(options[name]))
    lines = [["surg", "run", pipeline, "--data", data, "--preset", nearest]]
    lines += [["--set", _assignment(key, value)] for key, value in options[nearest].items()]
    return " \\\n  ".join(map(shlex.join, lines))


def _assignment(key: str, value: object) -> str:
    """The plainest spelling that `--set` reads back as this very value."""
    for text in (value if isinstance(value, str) else "", json.dumps(value, ensure_ascii=False)):
        with suppress(UserError):
            plain = f"{key}={text}"
            read = parse_assignments([plain])
            if text and plain.isprintable() and canonical(read) == canonical({key: value}):
                return plain
    return f"{key}={json.dumps(value)}"
