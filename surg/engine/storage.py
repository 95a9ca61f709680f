"""Shared storage: the `pyarrow.fs` location in SURG_STORAGE, of which each node keeps a copy."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

import pyarrow as pa
from pyarrow import fs

from surg.errors import UserError
from surg.redact import without_credentials

VARIABLE = "SURG_STORAGE"


def shared_storage() -> "Storage | None":
    """Return the storage that SURG_STORAGE names, or None if that is not set."""
    uri = os.environ.get(VARIABLE)
    return _open(uri) if uri else None


@lru_cache(maxsize=4)
def _open(uri: str) -> "Storage":
    try:
        absolute = uri if "://" in uri else str(Path(uri).expanduser().resolve())
        files, root = fs.FileSystem.from_uri(absolute)
        return Storage(files, root, absolute)
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{VARIABLE} cannot be used: {without_credentials(str(error))}") from None


class Storage:
    """A folder or bucket, with atomic writes. Names are relative, with forward slashes."""

    def __init__(self, files: fs.FileSystem, root: str, uri: str) -> None:
        self.uri = uri
        self._files = files
        self._root = root.rstrip("/")
        self._has_folders = files.type_name not in ("s3", "gcs")

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"

    @contextmanager
    def checking_settings(self) -> Iterator[None]:
        """Report an OSError as a mistake in the user's settings. Use it for a first request."""
        try:
            yield
        except OSError as error:
            message = f"Cannot use {VARIABLE}={self.uri} ({error}). Check its address and keys."
            raise UserError(without_credentials(message)) from None

    def check(self) -> None:
        """Raise UserError unless a file can be written and removed."""
        name = f"probes/{uuid.uuid4().hex}"
        with self.checking_settings():
            self.write(name, b"")
            self.remove(name)

    def exists(self, name: str) -> bool:
        return bool(self._files.get_file_info(self._path(name)).type == fs.FileType.File)

    def list(self, folder: str, *, recursive: bool = False) -> list[fs.FileInfo]:
        """List a folder, without hidden files such as those of unfinished writes."""
        selector = fs.FileSelector(self._path(folder), allow_not_found=True, recursive=recursive)
        return [info for info in self._files.get_file_info(selector) if info.base_name[0] != "."]

    def read(self, name: str) -> bytes | None:
        """Return a file's content, or None if it does not exist."""
        try:
            with self._files.open_input_stream(self._path(name), compression=None) as stream:
                return bytes(stream.read())
        except FileNotFoundError:
            return None

    def write(self, name: str, content: bytes | Path) -> None:
        """Write bytes, or upload a local file. Readers see all of it or nothing."""
        with self._replacing(name) as target:
            if isinstance(content, Path):
                fs.copy_files(str(content), target, destination_filesystem=self._files)
            else:
                with self._files.open_output_stream(target, compression=None) as stream:
                    stream.write(content)

    def copy(self, source: str, name: str) -> None:
        """Copy a file within the storage. On S3 that is one request, made by the calling thread."""
        with self._replacing(name) as target:
            self._files.copy_file(self._path(source), target)

    @contextmanager
    def _replacing(self, name: str) -> Iterator[str]:
        """Yield a path to write to, whose content then replaces the named file atomically."""
        path = self._path(name)
        if not self._has_folders:  # an object store publishes an upload only once it is complete
            yield path
            return
        folder = path.rpartition("/")[0]
        self._files.create_dir(folder)
        draft = f"{folder}/.{uuid.uuid4().hex}"
        try:
            yield draft
            self._files.move(draft, path)
        except OSError:
            with suppress(OSError):
                self._files.delete_file(draft)
            raise

    def download(self, name: str, path: Path) -> bool:
        """Copy a file to a local path. Return False if the storage does not have it."""
        if not self.exists(name):
            return False
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{uuid.uuid4().hex}")
        try:
            fs.copy_files(self._path(name), str(draft), source_filesystem=self._files)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        return True

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._files.delete_file(self._path(name))

    def remove_folder(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._files.delete_dir(self._path(name))
