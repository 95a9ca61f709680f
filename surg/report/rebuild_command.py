"""Builds the shell command that runs a trial's recipe again."""

import json
import shlex
from contextlib import suppress

from surg.engine.dotted_keys import Values, parse_assignments
from surg.errors import UserError
from surg.pipeline.loading import build_recipe, recipe_class, recipe_values
from surg.search.space import canonical_json


def rebuild_command(pipeline: str, data: str, values: Values) -> str:
    """Return a `surg run` command with the nearest preset, and a `--set` for each difference."""
    values = recipe_class(pipeline).migrate_values(values)

    def differences_from(preset: Values) -> Values:
        preset_values = recipe_values(build_recipe(pipeline, preset))
        return {
            key: value
            for key, value in values.items()
            if key not in preset_values
            or canonical_json(preset_values[key]) != canonical_json(value)
        }

    presets = recipe_class(pipeline).presets
    differences = {name: differences_from(preset) for name, preset in presets.items()}
    nearest = min(differences, key=lambda name: len(differences[name]))
    lines = [["surg", "run", pipeline, "--data", data, "--preset", nearest]]
    lines += [["--set", _assignment(key, value)] for key, value in differences[nearest].items()]
    return " \\\n  ".join(map(shlex.join, lines))


def _assignment(key: str, value: object) -> str:
    """Return the simplest `key=value` text that `--set` parses back to exactly this value."""
    candidates = [json.dumps(value, ensure_ascii=False)]
    if value and isinstance(value, str):
        candidates.insert(0, value)  # without quotes
    for text in candidates:
        assignment = f"{key}={text}"
        with suppress(UserError):
            parsed = parse_assignments([assignment])
            if assignment.isprintable() and canonical_json(parsed) == canonical_json({key: value}):
                return assignment
    return f"{key}={json.dumps(value)}"
