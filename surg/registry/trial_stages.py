"""Finds a finished trial's stage outputs: in the cache, in MLflow, or by computing them again."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from surg.engine.entry import CacheEntry, DamagedEntryError
from surg.engine.stage import Plan, with_ancestors
from surg.pipeline.runner import Runner
from surg.progress import console
from surg.tracking.permissions import PermissionDeniedError, explain_refusals
from surg.tracking.store import connect


class _DownloadedEntry(CacheEntry):
    """Stands in for a cache entry of which only the checkpoints in MLflow are left."""

    def __init__(self, files: Mapping[str, Path]) -> None:
        self._paths = files

    def path(self, name: str) -> Path:
        return self._paths[name]


class TrialStages(Mapping[str, CacheEntry]):
    """A trial's cache entries by node name, each fetched when it is first asked for.

    Computing a stage again is the last resort: MLflow has the weights that were scored, and a
    second training on a GPU would give slightly different ones.
    """

    def __init__(
        self,
        plan: Plan,
        keys: Mapping[str, str],
        trial_run_id: str | None,
        runner: Runner,
        prefix: str = "",
    ) -> None:
        self._prefix = prefix  # of a fold's tags and files in the trial's MLflow run
        self._nodes = {node.name: node for node in plan}
        self._run_id = trial_run_id
        self._runner = runner
        self._downloads = TemporaryDirectory()
        self._cached = self._find_cached_entries(plan, keys)
        self._found: dict[str, CacheEntry] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._nodes)

    def __len__(self) -> int:
        return len(self._nodes)

    def __contains__(self, name: object) -> bool:
        return name in self._nodes

    def __getitem__(self, name: str) -> CacheEntry:
        if name not in self._found:
            self._found[name] = self._verified(name) or self._download(name) or self._compute(name)
        return self._found[name]

    def _find_cached_entries(self, plan: Plan, keys: Mapping[str, str]) -> dict[str, CacheEntry]:
        """Return the trial's entries if all are cached, and none if any is missing.

        A missing stage may have been trained again, with other weights than the trial's.
        """
        entries: dict[str, CacheEntry] = {}
        for node in plan:
            entry = self._runner.cache.find(keys[node.name]) if node.name in keys else None
            if entry is None:
                return {}
            # The code may have been edited since, and the trial's own weights are wanted.
            as_run = replace(node, code=entry.manifest.code)
            if as_run.key(node.parent_entries(entries)) != entry.key:
                return {}
            entries[node.name] = entry
        return entries

    def _verified(self, name: str) -> CacheEntry | None:
        """Return a stage's cache entry if its files are intact. Discard it if they are not."""
        if entry := self._cached.get(name):
            try:
                for output in entry.outputs:
                    entry.path(output)
            except DamagedEntryError:
                self._runner.cache.discard(entry)
                return None
        return entry

    def _download(self, name: str) -> CacheEntry | None:
        """Download a stage's checkpoints from MLflow. Return None if it has none for this user."""
        from mlflow.exceptions import MlflowException

        stage = self._nodes[name].stage
        if not (stage.checkpoints and self._run_id):
            return None
        client = connect()
        folder = Path(self._downloads.name, name)
        folder.mkdir(exist_ok=True)
        try:
            with explain_refusals(
                f"read the weights of {name}, which are not in the cache",
                "Ask the sweep's owner for READ permission on its experiment, and on their "
                "'surg stages'.",
            ):
                tags = client.get_run(self._run_id).data.tags
                run_id = self._run_id if stage.light else tags[f"stage.{self._prefix}{name}"]
                path = f"{self._prefix if stage.light else ''}checkpoint"
                files = {
                    file: Path(client.download_artifacts(run_id, f"{path}/{file}", str(folder)))
                    for file in stage.checkpoints
                }
        except PermissionDeniedError as error:  # a missing run gives this too, so it is not fatal
            console.print(f"{error} Without that, the model's stages are computed again.")
            self._run_id = None
            return None
        except (MlflowException, OSError, KeyError):
            console.print(f"Neither the cache nor MLflow has {name}, so it is computed again.")
            return None
        return _DownloadedEntry(files)

    def _compute(self, name: str) -> CacheEntry:
        plan = with_ancestors(list(self._nodes.values()), [name])
        return self._runner.run(plan).entries[name]
