"""Which cached stages results still need: `surg cache status` and `prune`."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, get_args

from surg.engine import maintenance
from surg.engine.cache import StageCache
from surg.engine.storage import VARIABLE
from surg.errors import UserError
from surg.search.record import Record, open_sweep, sweep_names
from surg.training.device import Precision


@dataclass
class Usage:
    entries: int = 0
    bytes: int = 0
    needed_bytes: int = 0


def needed_keys(cache: StageCache) -> set[str]:
    """A promoted model needs none: its files are in MLflow."""
    keys = maintenance.protected_keys()
    for record in map(open_sweep, sweep_names()):
        trials = [*(searched := record.trials()), *record.reruns()]
        unfinished = [trial for trial in trials if not trial.is_over]
        results = [*searched[:1], record.winner(searched), *record.pareto_front(searched)]
        for trial in trials if unfinished or record.is_live() else filter(None, results):
            keys.update(trial.outcome.stages.values())
        pending = [trial.params for trial in unfinished]
        for params in [record.definition.space.baseline, *pending]:
            keys.update(_keys_ahead(record, params, cache))
    return keys


def _keys_ahead(record: Record, params: dict[str, Any], cache: StageCache) -> Iterator[str]:
    """What a trial would reuse, and the stages whose checkpoints it would continue from."""
    definition = record.definition
    try:
        dataset = definition.dataset()
        for precision in [noted] if (noted := record.note("precision")) else get_args(Precision):
            yield from maintenance.known_keys(definition.plan(params, dataset, precision), cache)
    except UserError:  # such as data that was removed: the trial cannot run either
        return


def _stored(cache: StageCache, shared: bool) -> list[maintenance.DiskUse]:
    if shared and cache.storage is None:
        raise UserError(f"--shared needs {VARIABLE}, which is not set.")
    return list(maintenance.in_shared_storage(cache) if shared else maintenance.on_this_node(cache))


def cache_status(*, shared: bool) -> dict[str, Any]:
    cache, stages = StageCache(), dict[str, Usage]()
    needed = needed_keys(cache)
    for stored in _stored(cache, shared):
        usage = stages.setdefault(stored.stage, Usage())
        usage.entries += 1
        usage.bytes += stored.size
        usage.needed_bytes += stored.size * (stored.key in needed)
    return {
        "bytes": sum(usage.bytes for usage in stages.values()),
        "freeable_bytes": sum(usage.bytes - usage.needed_bytes for usage in stages.values()),
        "stages": {stage: asdict(usage) for stage, usage in sorted(stages.items())},
    }


def prune_cache(*, shared: bool, everything: bool) -> dict[str, int]:
    cache = StageCache()
    stored = _stored(cache, shared)  # first, so that what a live sweep adds meanwhile is spared
    needed = set() if everything else needed_keys(cache)
    removed = [
        s for s in stored if s.key not in needed and maintenance.remove(cache, s.key, shared=shared)
    ]
    return {"removed": len(removed), "freed_bytes": sum(entry.size for entry in removed)}
