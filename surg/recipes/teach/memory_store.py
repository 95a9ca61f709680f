"""What teaching needs of a promoted model, kept under SURG_HOME/memories by content.

Cut-outs and backgrounds are patient pixels. So they go neither into the model nor to MLflow.
"""

import shutil
import uuid
from pathlib import Path

from surg.data.store.dataset import Dataset
from surg.digests import file_digest
from surg.engine.stage import with_ancestors
from surg.engine.storage import shared_storage
from surg.errors import UserError
from surg.home import state_folder
from surg.pipeline.recipe import Recipe
from surg.pipeline.runner import Runner
from surg.recipes.surgcss.inpaint import BACKGROUNDS_FILE, InpaintSettings
from surg.recipes.surgcss.memory import CUTOUTS_FILE, ReplaySettings
from surg.recipes.surgcss.recipe import SurgCSS
from surg.training.device import Precision

FOLDER = "memories"
PARTS = {"cutouts": ("memory", CUTOUTS_FILE), "backgrounds": ("inpaint", BACKGROUNDS_FILE)}


def _path(digest: str) -> Path:
    return state_folder(FOLDER) / f"{digest}.safetensors"


def _is_whole(digest: str) -> bool:
    return _path(digest).is_file() and file_digest(_path(digest)) == digest


def store_file(file: Path) -> str:
    """Store a copy. Returns the digest that `recall` takes."""
    path = _path(digest := file_digest(file))
    if not _is_whole(digest):
        shutil.copyfile(file, draft := path.with_name(f".{uuid.uuid4().hex}"))
        draft.replace(path)
    if (storage := shared_storage()) and not storage.exists(name := f"{FOLDER}/{path.name}"):
        storage.write(name, path)
    return digest


def find_file(digest: str) -> Path:
    path, storage = _path(digest), shared_storage()
    if storage and not _is_whole(digest):
        storage.download(f"{FOLDER}/{path.name}", path)
    if not _is_whole(digest):
        raise UserError(
            f"The model's memory {path} is missing or damaged. It does not travel with the model: "
            f"copy the folder '{FOLDER}' from the SURG_HOME in which the model was promoted."
        )
    return path


def store_memory(
    recipe: Recipe, dataset: Dataset, precision: Precision, runner: Runner
) -> dict[str, str]:
    """Part → digest; nothing for a model that is not class-incremental."""
    if not isinstance(recipe, SurgCSS):
        return {}
    if not recipe.rebalance.enabled:  # it has used no memory, so collect one, the cheap way
        recipe = recipe.model_copy(
            update={
                "rebalance": recipe.rebalance.model_copy(update={"enabled": True}),
                "inpaint": InpaintSettings(count=recipe.inpaint.count),
                "replay": ReplaySettings(),
            }
        )
    plan = recipe.full_plan(dataset, precision, diagnose=False)
    entries = runner.run(with_ancestors(plan, [stage for stage, _ in PARTS.values()])).entries
    return {part: store_file(entries[stage].path(file)) for part, (stage, file) in PARTS.items()}
