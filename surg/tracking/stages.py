"""Stages in MLflow: a run for each, which every trial and sweep that used it links to.

Shared weights are therefore stored once. A light stage belongs to one trial, and goes in its run.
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


def _files(entry: CacheEntry) -> dict[str, Path | str]:
    names = {f"checkpoint/{name}": name for name in entry.manifest.checkpoints}
    names |= {
        n.removeprefix(f"{VIEWS}/"): n for n in entry.manifest.files if n not in entry.outputs
    }
    files: dict[str, Path | str] = {}
    for artifact, name in names.items():
        with suppress(DamagedEntryError):  # pruned or damaged since; the scores still stand
            files[artifact] = entry.path(name)
    return files


class StageRuns:
    def __init__(self) -> None:
        self._experiment = Experiment(STAGES_EXPERIMENT)

    def attach(self, run: Run, entries: Mapping[str, CacheEntry]) -> None:
        """Give the run its own stages' files, and links to the shared ones."""
        links = []
        for name, entry in entries.items():
            if entry.manifest.light:
                run.files |= _files(entry)
            else:
                run.tags[f"stage.{name}"] = run_id = self._run_of(entry)
                links.append(f"[{name}]({self._experiment.link(run_id)})")
        if links:
            run.tags["mlflow.note.content"] = (
                f"Shared stages, with their weights: {' → '.join(links)}"
            )

    def _run_of(self, entry: CacheEntry) -> str:
        identity, manifest = f"stage/{entry.key}/{entry.digest[:16]}", entry.manifest
        if not self._experiment.has(identity, "FINISHED"):
            with FileLock(state_folder("mlflow") / "stages.lock"):  # sweeps share stages
                self._experiment.load(identity)
                if not self._experiment.has(identity, "FINISHED"):
                    run = Run(
                        identity=identity,
                        name=f"{manifest.stage} {entry.key[:8]}",
                        params=flatten(manifest.settings),
                        metrics=manifest.metrics | {"seconds": manifest.seconds},
                        curves=manifest.curves,
                        tags={"stage": manifest.stage, "key": entry.key},
                        files=_files(entry),
                        started=manifest.ended - manifest.seconds,
                        ended=manifest.ended,
                    )
                    self._experiment.write(run)
        return str(self._experiment.run_id(identity))
