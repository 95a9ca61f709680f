"""`surg cache status` and `surg cache prune`, which depend on the stages that sweeps still need."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, get_args

from surg.engine import maintenance
from surg.engine.cache import StageCache
from surg.engine.dotted_keys import Values
from surg.engine.shared_files import SHARED_FOLDER
from surg.engine.storage import VARIABLE
from surg.errors import UserError
from surg.search.cross_validation import MAX_ENSEMBLE_TRIALS
from surg.search.record import Record, open_sweep, sweep_names
from surg.training.device import Precision


@dataclass
class StageUsage:
    """The disk use of all cache entries of one stage."""

    entries: int = 0
    bytes: int = 0
    needed_bytes: int = 0


def needed_keys(cache: StageCache) -> set[str]:
    """Return the cache keys that pruning keeps. Promoted models need none: they are in MLflow."""
    keys = maintenance.protected_keys()
    for name in sweep_names():
        keys.update(_keys_needed_by_sweep(open_sweep(name), cache))
    return keys


def _keys_needed_by_sweep(record: Record, cache: StageCache) -> Iterator[str]:
    """Yield all keys of an unfinished sweep, or else those of its baseline, winner and front."""
    trials = record.trials()
    trials_and_reruns = [*trials, *record.reruns()]
    unfinished = [trial for trial in trials_and_reruns if not trial.is_finished]
    if unfinished or record.is_running():
        needed = trials_and_reruns
    else:
        needed = [*trials[:1], *record.pareto_front(trials)]
        if winner := record.winner(trials):
            needed.append(winner)
        if record.definition.space.folds:
            needed += record.ranked(trials)[:MAX_ENSEMBLE_TRIALS]
    for trial in needed:
        for part in trial.outcome.parts().values():
            yield from part.stages.values()
    for params in [record.definition.space.baseline, *(trial.params for trial in unfinished)]:
        for fold_params in record.definition.fold_params(params):
            yield from _planned_keys(record, fold_params, cache)


def _planned_keys(record: Record, params: Values, cache: StageCache) -> Iterator[str]:
    """Yield the keys of the stages that a trial would reuse, or resume from a checkpoint."""
    definition = record.definition
    recorded_precision = record.note("precision")
    precisions = [recorded_precision] if recorded_precision else get_args(Precision)
    try:
        dataset = definition.dataset()
        for precision in precisions:
            yield from maintenance.known_keys(definition.plan(params, dataset, precision), cache)
    except UserError:  # for example, its data was removed; then the trial cannot run either
        return


def _disk_use(cache: StageCache, shared: bool) -> list[maintenance.DiskUse]:
    if not shared:
        return list(maintenance.local_disk_use(cache))
    if cache.storage is None:
        raise UserError(f"--shared needs {VARIABLE}, which is not set.")
    return list(maintenance.shared_disk_use(cache))


def cache_status(*, shared: bool) -> dict[str, Any]:
    """Return the disk use by stage, of this node's cache or of shared storage."""
    cache = StageCache()
    needed = needed_keys(cache)
    stages: dict[str, StageUsage] = {}
    for entry in maintenance.count_files_once(_disk_use(cache, shared), needed):
        usage = stages.setdefault(entry.stage, StageUsage())
        usage.entries += 1
        usage.bytes += entry.size
        if entry.key in needed:
            usage.needed_bytes += entry.size
    return {
        "bytes": sum(usage.bytes for usage in stages.values()),
        "freeable_bytes": sum(usage.bytes - usage.needed_bytes for usage in stages.values()),
        "stages": {stage: asdict(usage) for stage, usage in sorted(stages.items())},
    }


def prune_cache(*, shared: bool, everything: bool) -> dict[str, int]:
    """Remove the entries that nothing needs, or all. Return their number and size."""
    cache = StageCache()
    entries = _disk_use(cache, shared)  # first, so that what a running sweep adds meanwhile stays
    needed = set() if everything else needed_keys(cache)
    removed = []
    unused_bytes = 0
    for entry in maintenance.count_files_once(entries, needed):
        if entry.key == SHARED_FOLDER:
            unused_bytes = entry.size
        elif entry.key not in needed and maintenance.remove(cache, entry.key, shared=shared):
            removed.append(entry)
    maintenance.remove_unused_files(cache)
    freed_bytes = unused_bytes + sum(entry.size for entry in removed)
    return {"removed": len(removed), "freed_bytes": freed_bytes}
