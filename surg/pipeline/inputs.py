"""Tracks the weights and prompt files that a recipe reads, so that a sweep notices a change."""

import os
from collections.abc import Mapping
from typing import Any

from surg.engine.stage import Plan
from surg.models.settings import backbone_identity
from surg.models.transformers_config import is_transformers_name
from surg.models.weights import pretrained_source
from surg.settings import ExternalInput, walk_settings


def external_input_digests(plan: Plan, values: Mapping[str, Any]) -> dict[str, str]:
    """Return, by location, the digests of the files that the recipe or its stages name."""
    digests = {}
    for value in values.values():
        if isinstance(value, str) and os.path.isfile(value):  # noqa: PTH113 (Path.is_file may raise)
            digests[value] = pretrained_source(value).digest
    backbone = values.get("model.backbone", "")
    if is_transformers_name(backbone):
        digests[f"{backbone} (config)"] = backbone_identity(backbone)
    for node in plan:
        if node.name == "data":  # a sweep records its dataset separately
            continue
        for settings in walk_settings(node.stage):
            if isinstance(settings, ExternalInput):
                digests[f"{settings.location} ({node.name})"] = settings.digest
    return digests


def changed_input(plan: Plan, values: Mapping[str, Any], earlier: Mapping[str, str]) -> str | None:
    """Return the location of an input whose digest differs from the earlier one, if any does."""
    for location, digest in external_input_digests(plan, values).items():
        if earlier.get(location, digest) != digest:
            return location
    return None
