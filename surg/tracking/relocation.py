"""Updates the embedded MLflow store after SURG_HOME was moved or copied.

MLflow stores absolute artifact URIs. Left alone, a moved home would lose its models, and a copy
would write to its original. The location of MLflow's default experiment records where the home
was when it was last opened.
"""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import unquote

from surg.errors import UserError

DEFAULT_EXPERIMENT_ID = 0
LOCK_TIMEOUT_SECONDS = 60.0


def update_artifact_uris(database: Path, artifacts: Path) -> None:
    """Point every URI under an earlier location of the `artifacts` folder at its present one.

    It is one transaction, so after a kill the next call starts again. If the home has not moved,
    it reads one row. The caller keeps other processes from calling it at the same time.
    """
    root = artifacts.as_uri()
    default_location = f"{root}/Default"
    try:
        connection = sqlite3.connect(database, timeout=LOCK_TIMEOUT_SECONDS)
        with closing(connection), connection:
            query = "SELECT artifact_location FROM experiments WHERE experiment_id = ?"
            if connection.execute(query, [DEFAULT_EXPERIMENT_ID]).fetchone() == (default_location,):
                return
            for earlier_root in _earlier_roots(connection, database, artifacts) - {root}:
                _copy_models_left_behind(connection, earlier_root, artifacts)
                _replace_everywhere(connection, f"{earlier_root}/", f"{root}/")
            connection.execute(
                "UPDATE experiments SET artifact_location = ? WHERE experiment_id = ?",
                [default_location, DEFAULT_EXPERIMENT_ID],
            )
    except (sqlite3.Error, OSError) as error:
        raise UserError(
            f"Cannot record the location of SURG_HOME in {database} ({error}). "
            "Check that its folder is writable and its disk is not full, and try again."
        ) from error


def _earlier_roots(connection: sqlite3.Connection, database: Path, artifacts: Path) -> set[str]:
    """Return the URIs that the `artifacts` folder has had.

    Version 0.1.0 did not record the location, so the other experiments are searched too. Their
    path alone proves nothing: SURG_STORAGE can be a folder named `mlflow` as well.
    """
    suffix = f"/{artifacts.parent.name}/{artifacts.name}"
    experiments = connection.execute("SELECT experiment_id, artifact_location FROM experiments")
    roots = set()
    for experiment_id, location in experiments.fetchall():
        root, _, folder = (location or "").rpartition("/")
        if not (root.startswith("file://") and root.endswith(suffix)):
            continue
        is_recorded = experiment_id == DEFAULT_EXPERIMENT_ID
        files_are_here = (artifacts / unquote(folder)).is_dir()
        is_in_another_home = _is_readable(_local_path(root).with_name(database.name))
        if is_recorded or files_are_here or is_in_another_home:
            roots.add(root)
    return roots


def _copy_models_left_behind(
    connection: sqlite3.Connection, earlier_root: str, artifacts: Path
) -> None:
    """Copy in the models that version 0.1.0 wrote to the earlier location after a move."""
    for (source,) in connection.execute("SELECT source FROM model_versions").fetchall():
        if not (source or "").startswith(f"{earlier_root}/"):
            continue
        target = artifacts / unquote(source.removeprefix(f"{earlier_root}/"))
        if ".." in target.parts or target.exists() or not _is_readable(_local_path(source)):
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=target.parent) as scratch:
            draft = shutil.copytree(_local_path(source), Path(scratch, "model"))
            draft.rename(target)


def _replace_everywhere(connection: sqlite3.Connection, old: str, new: str) -> None:
    """Replace text in every column of every table.

    URIs are in experiments, runs, models, traces, tags and notes, and MLflow keeps adding tables.
    """
    columns = connection.execute(
        "SELECT tables.name, columns.name "
        "FROM sqlite_master AS tables, pragma_table_info(tables.name) AS columns "
        "WHERE tables.type = 'table'"
    )
    for table, column in columns.fetchall():
        connection.execute(
            f'UPDATE "{table}" SET "{column}" = replace("{column}", :old, :new) '
            f"""WHERE typeof("{column}") = 'text' AND instr("{column}", :old)""",
            {"old": old, "new": new},
        )


def _local_path(uri: str) -> Path:
    return Path(unquote(uri.removeprefix("file://")))


def _is_readable(path: Path) -> bool:
    # Path.exists raises if the original belongs to another user.
    return os.access(path, os.R_OK)
