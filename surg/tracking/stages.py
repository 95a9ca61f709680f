"""Logs each shared stage as an MLflow run, which every trial that used the stage links to.

Shared weights are therefore stored once. A light stage belongs to one trial, so its files go in
that trial's run.
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from surg.engine.dotted_keys import flatten
from surg.engine.entry import VIEWS, CacheEntry, DamagedEntryError
from surg.home import state_folder
from surg.tracking.runs import Experiment, Run

STAGES_EXPERIMENT = "surg stages"
NOTE_TAG = "mlflow.note.content"


class StageRuns:
    """The user's experiment that holds a run for each shared stage."""

    def __init__(self) -> None:
        self._experiment = Experiment.named(STAGES_EXPERIMENT)

    def attach(self, run: Run, entries: Mapping[str, CacheEntry], prefix: str = "") -> None:
        """Add the light stages' files to the run, and links to the runs of the shared stages.

        `prefix` tells a trial's folds apart.
        """
        links = []
        for name, entry in entries.items():
            if entry.manifest.light:
                run.files |= {prefix + path: file for path, file in _artifacts(entry).items()}
            else:
                run_id = self._write_once(entry)
                run.tags[f"stage.{prefix}{name}"] = run_id
                links.append(f"[{prefix}{name}]({self._experiment.link(run_id)})")
        if links:
            note = run.tags.get(NOTE_TAG, "Shared stages, with their weights:")
            run.tags[NOTE_TAG] = f"{note}\n\n{' → '.join(links)}"

    def _write_once(self, entry: CacheEntry) -> str:
        """Write the stage's run unless it exists, and return its id."""
        identity = f"stage/{entry.key}/{entry.digest[:16]}"
        if not self._experiment.has_status(identity, "FINISHED"):
            with FileLock(state_folder("mlflow") / "stages.lock"):  # sweeps share stages
                self._experiment.load(identity)
                if not self._experiment.has_status(identity, "FINISHED"):
                    self._experiment.write(_stage_run(entry, identity))
        return str(self._experiment.run_id(identity))


def _stage_run(entry: CacheEntry, identity: str) -> Run:
    manifest = entry.manifest
    return Run(
        identity=identity,
        name=f"{manifest.stage} {entry.key[:8]}",
        params=flatten(manifest.settings),
        metrics=manifest.metrics | {"seconds": manifest.seconds},
        curves=manifest.curves,
        tags={"stage": manifest.stage, "key": entry.key},
        files=_artifacts(entry),
        started=manifest.ended - manifest.seconds,
        ended=manifest.ended,
    )


def _artifacts(entry: CacheEntry) -> dict[str, Path | str]:
    """Return the stage's checkpoints and its files for viewing, by artifact path."""
    file_names = {f"checkpoint/{name}": name for name in entry.manifest.checkpoints}
    for name in entry.manifest.files:
        if name not in entry.outputs:
            file_names[name.removeprefix(f"{VIEWS}/")] = name
    artifacts: dict[str, Path | str] = {}
    for artifact, name in file_names.items():
        with suppress(DamagedEntryError):  # the scores are still valid without the file
            artifacts[artifact] = entry.path(name)
    return artifacts
