"""What a sweep's worker does first. The driver loads this too, so it imports little."""

import gc

import ray

from surg.errors import UserError
from surg.execution.trainers import WorkerConfig


def serve_trials(config: WorkerConfig) -> None:
    """Check this worker's node, and then run the broker's tasks."""
    # Only a worker should pay for these imports. They create a million long-lived objects, which
    # the garbage collector need never visit.
    gc.disable()
    from surg.execution import worker, worker_group
    from surg.execution.device import open_device

    gc.freeze()
    gc.enable()
    try:
        if config.probe:
            config.probe.check()
        device = open_device(config.resources)
    except UserError as error:
        ray.get(config.broker.report_refusal.remote(str(error)))
        return
    serve = worker_group.serve if config.size > 1 else worker.serve
    serve(config, device)
