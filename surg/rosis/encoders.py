"""Finding the files of pretrained encoders, which stage keys know by their digests."""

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


class TextEncoder(ExternalInput):
    """A BERT or a CLIP. The digest covers its weights, its config and its vocabulary."""

    files: tuple[str, str, str]  # in that order

    def path(self, place: int) -> Path:
        return pretrained_file(self.location, self.files[place])

    def check_unchanged(self) -> None:
        if _digest(self.location, self.files) != self.digest:
            raise UserError(f"The files of '{self.location}' changed after this run was planned.")


def swin_source(model: PromptModelSettings) -> ExternalInput | None:
    if model.family == "tpsis" or model.weights == RANDOM:
        return None
    try:
        own = model.weights != "pretrained"
        return pretrained_source(model.weights if own else f"timm/{model.swin}")
    except UserError as error:
        check_swin(model.swin)
        raise UserError(f"model.weights: {error}") from error


def check_swin(name: str) -> None:
    import timm

    known = timm.list_models(module="swin_transformer", include_tags=True)
    if name not in known:
        raise UserError(f"model.swin: timm has no Swin '{name}'. {suggest(name, known)}")


def text_encoder_source(model: PromptModelSettings, size: tuple[int, int]) -> TextEncoder | None:
    key, name = ("clip", model.clip) if model.family == "tpsis" else ("bert", model.bert)
    if name == RANDOM:
        return None
    try:
        if Path(name).expanduser().is_file():
            raise UserError(f"{name} is a file. Give the folder that also holds {CONFIG_FILE}.")
        _check_config(json.loads(pretrained_file(name, CONFIG_FILE).read_bytes()), name, key, size)
        files = (
            _weights_name(name),
            CONFIG_FILE,
            "vocab.txt" if key == "bert" else "tokenizer.json",
        )
        return TextEncoder(digest=_digest(name, files), location=name, files=files)
    except (UserError, json.JSONDecodeError) as error:
        raise UserError(f"model.{key}: {error}") from error


def _check_config(config: dict[str, Any], name: str, kind: str, size: tuple[int, int]) -> None:
    if (found := config.get("model_type", kind)) != kind:
        raise UserError(f"'{name}' is a {found} model, not a {kind} one.")
    patch = config.get("vision_config", {}).get("patch_size", 1)
    if any(side % patch for side in size):
        raise UserError(f"'{name}' needs the sides of data.size to be multiples of {patch}.")


@lru_cache(maxsize=16)
def _weights_name(name: str) -> str:
    # Some repositories, older than safetensors, have PyTorch's format alone.
    try:
        pretrained_file(name)
    except UserError as error:
        try:
            return pretrained_file(name, "pytorch_model.bin").name
        except UserError:
            raise error from None
    return WEIGHTS_FILE


def _digest(name: str, files: Iterable[str]) -> str:
    return json_digest([pretrained_source(str(pretrained_file(name, f))).digest for f in files])
