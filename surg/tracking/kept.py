"""A finished trial's stages, wherever they still are: in the cache, or as weights in MLflow."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from surg.pipeline.entry import DamagedEntryError, Entry
from surg.pipeline.runner import Runner
from surg.pipeline.stage import Node, Plan, needed_for
from surg.progress import console
from surg.tracking.store import connect


class _Checkpoints(Entry):
    """Stands in for an entry of which only the checkpoints are left."""

    def __init__(self, files: Mapping[str, Path]) -> None:
        self._paths = files

    def path(self, name: str) -> Path:
        return self._paths[name]


class KeptStages(Mapping[str, Entry]):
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
        self._found: dict[str, Entry] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._nodes)

    def __len__(self) -> int:
        return len(self._nodes)

    def __contains__(self, name: object) -> bool:
        return name in self._nodes

    def __getitem__(self, name: str) -> Entry:
        if name not in self._found:
            node = self._nodes[name]
            self._found[name] = self._whole(name) or self._download(node) or self._compute(name)
        return self._found[name]

    def _still_cached(self, plan: Plan, keys: Mapping[str, str]) -> dict[str, Entry]:
        """Nothing, unless all is there under the keys that the trial recorded: a part may have
        been trained again, with other weights."""
        entries: dict[str, Entry] = {}
        for node in plan:
            parents = {role: entries[name] for role, name in node.parents.items()}
            entry = self._runner.cache.find(node.key(parents))
            if entry is None or entry.key != keys.get(node.name):
                return {}
            entries[node.name] = entry
        return entries

    def _whole(self, name: str) -> Entry | None:
        if entry := self._cached.get(name):
            try:
                for output in entry.outputs:
                    entry.path(output)
            except DamagedEntryError:
                self._runner.cache.discard(entry)
                return None
        return entry

    def _download(self, node: Node) -> Entry | None:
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

    def _compute(self, name: str) -> Entry:
        return self._runner.run(needed_for(list(self._nodes.values()), [name])).entries[name]
