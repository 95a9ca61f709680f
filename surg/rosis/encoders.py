"""Finding and checking the files of pretrained encoders. Stage keys hold their digests."""

import json
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

from surg.digests import json_digest
from surg.errors import UserError, suggest
from surg.models.weights import WEIGHTS_FILE, pretrained_file, pretrained_source
from surg.rosis.architecture import RANDOM, PromptModelSettings
from surg.settings import ExternalInput

CONFIG_FILE = "config.json"
PYTORCH_WEIGHTS_FILE = "pytorch_model.bin"
VOCABULARY_FILES = {"bert": "vocab.txt", "clip": "tokenizer.json"}


class TextEncoderFiles(ExternalInput):
    """The files of a pretrained BERT or CLIP. The digest covers all three."""

    files: tuple[str, str, str]  # the names of its weights, its config and its vocabulary

    def weights_path(self) -> Path:
        return pretrained_file(self.location, self.files[0])

    def config_path(self) -> Path:
        return pretrained_file(self.location, self.files[1])

    def vocabulary_path(self) -> Path:
        return pretrained_file(self.location, self.files[2])

    def check_unchanged(self) -> None:
        """Raise UserError if the files no longer have the digest that is in the stage's key."""
        if _files_digest(self.location, self.files) != self.digest:
            raise UserError(f"The files of '{self.location}' changed after this run was planned.")


def find_swin_weights(model: PromptModelSettings) -> ExternalInput | None:
    """Return Swin's pretrained weights, or None if the model uses none."""
    if model.family == "tpsis" or model.weights == RANDOM:
        return None
    location = f"timm/{model.swin}" if model.weights == "pretrained" else model.weights
    try:
        return pretrained_source(location)
    except UserError as error:
        check_swin_name(model.swin)  # a misspelt name is the likelier cause
        raise UserError(f"model.weights: {error}") from error


def check_swin_name(name: str) -> None:
    """Raise UserError if timm has no Swin of this name."""
    import timm

    known = timm.list_models(module="swin_transformer", include_tags=True)
    if name not in known:
        raise UserError(f"model.swin: timm has no Swin '{name}'. {suggest(name, known)}")


def find_text_encoder(model: PromptModelSettings, size: tuple[int, int]) -> TextEncoderFiles | None:
    """Return the files of the pretrained BERT or CLIP, or None for random weights."""
    model_type, location = ("clip", model.clip) if model.family == "tpsis" else ("bert", model.bert)
    if location == RANDOM:
        return None
    try:
        if Path(location).expanduser().is_file():
            raise UserError(f"{location} is a file. Give the folder that also holds {CONFIG_FILE}.")
        config = json.loads(pretrained_file(location, CONFIG_FILE).read_bytes())
        _check_config(config, location, model_type, size)
        files = (_weights_file_name(location), CONFIG_FILE, VOCABULARY_FILES[model_type])
        digest = _files_digest(location, files)
    except (UserError, json.JSONDecodeError) as error:
        raise UserError(f"model.{model_type}: {error}") from error
    return TextEncoderFiles(digest=digest, location=location, files=files)


def _check_config(
    config: dict[str, Any], location: str, model_type: str, size: tuple[int, int]
) -> None:
    """Raise UserError if the model is of another type, or its patches do not tile the frame."""
    actual_type = config.get("model_type", model_type)
    if actual_type != model_type:
        raise UserError(f"'{location}' is a {actual_type} model, not a {model_type} one.")
    patch = config.get("vision_config", {}).get("patch_size", 1)
    if any(side % patch for side in size):
        raise UserError(f"'{location}' needs the sides of data.size to be multiples of {patch}.")


@lru_cache(maxsize=16)
def _weights_file_name(location: str) -> str:
    """Return the name of the safetensors file or, in older repositories, of PyTorch's."""
    try:
        pretrained_file(location)
    except UserError as error:
        try:
            return pretrained_file(location, PYTORCH_WEIGHTS_FILE).name
        except UserError:
            raise error from None
    return WEIGHTS_FILE


def _files_digest(location: str, files: Iterable[str]) -> str:
    paths = [pretrained_file(location, name) for name in files]
    return json_digest([pretrained_source(str(path)).digest for path in paths])
