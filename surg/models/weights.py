"""Writes our safetensors files, and finds pretrained ones on disk or on the Hugging Face hub."""

import json
from collections.abc import Callable, Iterator, Mapping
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
FindFile = Callable[[str], Path]  # from a file, folder or hub name to a local path

WEIGHTS_FILE = "model.safetensors"
PYTORCH_WEIGHTS_FILE = "pytorch_model.bin"  # all that some older repositories have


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


def optional_pretrained_file(name: str, filename: str) -> Path | None:
    """Return what `pretrained_file` does, or None if the folder or repository has no such file."""
    local = Path(name).expanduser()
    if local.is_dir():
        return local / filename if (local / filename).is_file() else None
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import RemoteEntryNotFoundError

    if not local.is_file():
        with explain_download_errors(name, filename):
            cached = try_to_load_from_cache(name, filename)
        if cached is not None and not isinstance(cached, str):  # the hub has said so before
            return None
    try:
        return pretrained_file(name, filename)
    except UserError as error:
        if isinstance(error.__cause__, RemoteEntryNotFoundError):
            return None
        raise


def encoder_weights_file(name: str) -> Path:
    """Return the path of an encoder's safetensors file or, failing that, of PyTorch's."""
    for filename in (WEIGHTS_FILE, PYTORCH_WEIGHTS_FILE):
        if path := optional_pretrained_file(name, filename):
            return path
    raise UserError(
        f"'{name}' has no {WEIGHTS_FILE}. Save the weights there as one file, or give their path."
    )


@lru_cache(maxsize=64)
def _cached_digest(path: Path, modified_ns: int) -> str:
    """Return the file's digest. `modified_ns` is only part of the cache's key."""
    return file_digest(path)


def pretrained_source(name: str, find: FindFile = pretrained_file) -> ExternalInput:
    """Return the weights' digest, which goes in stage keys, along with their location."""
    path = find(name)
    digest = _cached_digest(path, path.stat().st_mtime_ns)
    return ExternalInput(digest=digest, location=name)


def fetch_pretrained(source: ExternalInput, find: FindFile = pretrained_file) -> Path:
    """Return the path of the weights on this node.

    Raises:
        UserError: They no longer have the digest that is in the stage's key.
    """
    if pretrained_source(source.location, find).digest != source.digest:
        raise UserError(f"The weights '{source.location}' changed after this run was planned.")
    return find(source.location)
