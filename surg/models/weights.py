"""Writes our safetensors files, and finds pretrained ones on disk or on the Hugging Face hub."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from surg.digests import file_digest
from surg.errors import UserError
from surg.settings import ExternalInput

Weights = dict[str, Tensor]

WEIGHTS_FILE = "model.safetensors"


def save_weights(path: Path, tensors: Mapping[str, Tensor], metadata: object = None) -> None:
    """Write a safetensors file, with any JSON value as its metadata."""
    stored = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    # One metadata key, since safetensors writes several in an order that changes the digest.
    save_file(stored, path, {"surg": json.dumps(metadata, sort_keys=True)})


def read_metadata(path: Path) -> Any:
    """Return the metadata that `save_weights` stored."""
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["surg"])


@contextmanager
def explain_download_errors(name: str, what: str, key: str | None = None) -> Iterator[None]:
    """Turn any failure to download `what` from the repository `name` into a UserError.

    The message starts with `key`, the setting that holds the name, if there is one.
    """
    try:
        yield
    except Exception as error:  # the hub client raises a dozen unrelated types
        message = (
            f"'{name}' is no file or folder here, and its {what} could not be downloaded from "
            f"the Hugging Face hub ({type(error).__name__}). Check the name, or download the "
            "weights elsewhere and give their folder."
        )
        raise UserError(f"{key}: {message}" if key else message) from error


def pretrained_file(name: str, filename: str = WEIGHTS_FILE) -> Path:
    """Return the local path of pretrained weights, and download them if needed.

    `name` is a file, a folder or a hub repository. Once downloaded, it needs no network.
    """
    local = Path(name).expanduser()
    if local.is_file():
        return local
    if local.is_dir():
        if not (local / filename).is_file():
            raise UserError(f"The folder {local} has no {filename}.")
        return local / filename
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    with explain_download_errors(name, filename):
        cached = try_to_load_from_cache(name, filename)
        return Path(cached if isinstance(cached, str) else hf_hub_download(name, filename))


@lru_cache(maxsize=64)
def _cached_digest(path: Path, modified_ns: int) -> str:
    """Return the file's digest. `modified_ns` is only part of the cache's key."""
    return file_digest(path)


def pretrained_source(name: str) -> ExternalInput:
    """Return the weights' digest, which goes in stage keys, along with their location."""
    path = pretrained_file(name)
    digest = _cached_digest(path, path.stat().st_mtime_ns)
    return ExternalInput(digest=digest, location=name)


def fetch_pretrained(source: ExternalInput) -> Path:
    """Return the path of the weights on this node.

    Raises:
        UserError: They no longer have the digest that is in the stage's key.
    """
    if pretrained_source(source.location).digest != source.digest:
        raise UserError(f"The weights '{source.location}' changed after this run was planned.")
    return pretrained_file(source.location)
