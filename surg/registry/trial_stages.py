"""A finished trial's stages, wherever they still are: in the cache, or as weights in MLflow."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from surg.engine.entry import CacheEntry, DamagedEntryError
from surg.engine.stage import Plan, with_ancestors
from surg.pipeline.runner import Runner
from surg.pipeline.stage import Node
from surg.progress import console
from surg.tracking.store import connect


class _Checkpoints(CacheEntry):
    """Stands in for an entry of which only the checkpoints are left."""

    def __init__(self, files: Mapping[str, Path]) -> None:
        self._paths = files

    def path(self, name: str) -> Path:
        return self._paths[name]


class TrialStages(Mapping[str, CacheEntry]):
    """By node name. A stage is computed again only if it is asked for, and is kept nowhere.

    MLflow's weights are the very ones that were scored, which a second training on a GPU is not.
    """

    def __init__(
        self, plan: Plan, keys: Mapping[str, str], trial_run_id: str | None, runner: Runner
    ) -> None:
        self._nodes = {node.name: node for node in plan}
        self._run_id, self._runner = trial_run_id, runner
        self._downloads = TemporaryDirectory()
        self._cached = self._still_cached(plan, keys)
        self._found: dict[str, CacheEntry] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._nodes)

    def __len__(self) -> int:
        return len(self._nodes)

    def __contains__(self, name: object) -> bool:
        return name in self._nodes

    def __getitem__(self, name: str) -> CacheEntry:
        if name not in self._found:
            node = self._nodes[name]
            self._found[name] = self._whole(name) or self._download(node) or self._compute(name)
        return self._found[name]

    def _still_cached(self, plan: Plan, keys: Mapping[str, str]) -> dict[str, CacheEntry]:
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

    def _whole(self, name: str) -> CacheEntry | None:
        if entry := self._cached.get(name):
            try:
                for output in entry.outputs:
                    entry.path(output)
            except DamagedEntryError:
                self._runner.cache.discard(entry)
                return None
        return entry

    def _download(self, node: Node) -> CacheEntry | None:
        from mlflow.exceptions import MlflowException

        if not (node.stage.checkpoints and self._run_id):
            return None
        client, folder = connect(), Path(self._downloads.name, node.name)
        folder.mkdir(exist_ok=True)
        try:
            tags = client.get_run(self._run_id).data.tags
            run_id = self._run_id if node.stage.light else tags[f"stage.{node.name}"]
            files = {
                name: Path(client.download_artifacts(run_id, f"checkpoint/{name}", str(folder)))
                for name in node.stage.checkpoints
            }
        except (MlflowException, OSError, KeyError):
            console.print(f"Neither the cache nor MLflow has {node.name}, so it is computed again.")
            return None
        return _Checkpoints(files)

    def _compute(self, name: str) -> CacheEntry:
        return self._runner.run(with_ancestors(list(self._nodes.values()), [name])).entries[name]
