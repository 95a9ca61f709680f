"""The training loop. `fit` trains every model in surg."""

import math
import os
import time

import numpy as np
import torch
from torch import Tensor

from surg.digests import derive_seed
from surg.engine.entry import Curves
from surg.training.checkpoint import LoopState, load_checkpoint, save_checkpoint
from surg.training.distributed import (
    broadcast_object,
    broadcast_state,
    is_rank_zero,
    mean_over_ranks,
    sync_batch_norm,
)
from surg.training.learner import Batch, Learner, TrainingContext
from surg.training.schedule import Schedule, batch_indices
from surg.training.updater import Updater

CURVE_POINTS = 50
MAX_UPDATES_PER_POINT = 100
SECONDS_BETWEEN_CHECKPOINTS = 60.0
MAX_TIME_FRACTION_SAVING = 0.05
CHECKPOINT_VARIABLE = "SURG_CHECKPOINT_SECONDS"


class DivergedError(FloatingPointError):
    """The loss is no longer a finite number."""


def fit(learner: Learner, schedule: Schedule, context: TrainingContext) -> Curves:
    """Train the learner in place, and return its curves. It ends in evaluation mode.

    An update's random draws depend only on the seed and the update's number, so a resumed training
    gives the same result as an uninterrupted one.
    """
    learner.to(context.device)
    broadcast_state(learner)
    with sync_batch_norm(learner):
        state = _train(learner, schedule, context)
    if state.best_weights:
        learner.load_state_dict(state.best_weights)
    learner.zero_grad()
    learner.eval()
    return state.curves


def _train(learner: Learner, schedule: Schedule, context: TrainingContext) -> LoopState:
    updater = Updater(learner, schedule, context)
    state = LoopState()
    if context.checkpoint:
        state = load_checkpoint(context.checkpoint, learner, updater.optimizer)
    checkpointer = _Checkpointer(learner, updater.optimizer, context)
    update_count = schedule.update_count(learner.sample_count)
    log_every = min(math.ceil(update_count / CURVE_POINTS), MAX_UPDATES_PER_POINT)
    # Not once per pass over the samples: if those are few, validation would take most of the time.
    validate_every = math.ceil(update_count / max(schedule.epochs, 1))
    recent_losses: list[Tensor] = []  # since the last point of the curves

    context.report(context.label, state.update, update_count)
    learner.train()
    while state.update < update_count:
        batch = _sample_batch(learner, schedule, context, state.update)
        learning_rate = schedule.learning_rate(state.update, update_count)
        losses = updater.update(batch, learning_rate)
        recent_losses.append(torch.stack(list(losses.values())))
        state.update += 1
        is_last = state.update == update_count

        if learner.keep_best and (is_last or state.update % validate_every == 0):
            _track_best(learner, state)
        if context.pruner and context.pruner.due(state.update, update_count):
            score = _validate(learner)
            if score is not None:
                context.pruner.check(state.update, update_count, score)
        if is_last or state.update % log_every == 0:
            mean_losses = mean_over_ranks(torch.stack(recent_losses).mean(0))
            values = mean_losses.tolist()  # the loop's only wait for the GPU
            _log_losses(state, dict(zip(losses, values, strict=True)), context.label)
            recent_losses.clear()
            checkpointer.save_if_due(state)
        context.report(context.label, state.update, update_count)
    return state


class _Checkpointer:
    """Saves a checkpoint once a minute, or less often if the model is large or storage is slow."""

    def __init__(
        self, learner: Learner, optimizer: torch.optim.Optimizer, context: TrainingContext
    ) -> None:
        self._learner = learner
        self._optimizer = optimizer
        self._context = context
        self._fixed_interval = float(os.environ.get(CHECKPOINT_VARIABLE) or 0)
        self._interval = self._fixed_interval or SECONDS_BETWEEN_CHECKPOINTS
        self._saved_at = time.monotonic()

    def save_if_due(self, state: LoopState) -> None:
        path = self._context.checkpoint
        started = time.monotonic()
        if not path or not is_rank_zero() or started <= self._saved_at + self._interval:
            return
        save_checkpoint(path, self._learner, self._optimizer, state)
        self._context.checkpoint_saved()
        self._saved_at = time.monotonic()
        if not self._fixed_interval:
            seconds_saving = self._saved_at - started
            self._interval = max(self._interval, seconds_saving / MAX_TIME_FRACTION_SAVING)


def _sample_batch(
    learner: Learner, schedule: Schedule, context: TrainingContext, update: int
) -> Batch:
    """Seed every random generator for this update, and return its batch."""
    seed = derive_seed(context.seed, update)
    # `torch.manual_seed` would also record a stack trace for each backend not yet started.
    torch.default_generator.manual_seed(seed)
    if context.device.type == "cuda":
        torch.cuda.manual_seed(seed)
    rng = np.random.default_rng(seed)
    if learner.sample_weights is None:
        indices = batch_indices(context.seed, update, schedule.batch_size, learner.sample_count)
    else:
        indices = rng.choice(learner.sample_count, schedule.batch_size, p=learner.sample_weights)
    return learner.batch(indices, rng)


def _log_losses(state: LoopState, losses: dict[str, float], label: str) -> None:
    """Add a point to each loss curve, or raise DivergedError if the total is not finite."""
    total = sum(losses.values())
    if not math.isfinite(total):
        raise DivergedError(
            f"The loss of {label} became {total} by update {state.update}. Lower its learning rate."
        )
    points = {"loss": total}
    if len(losses) > 1:
        points |= {f"loss/{name}": value for name, value in losses.items()}
    for name, value in points.items():
        state.curves.setdefault(name, []).append((state.update, value))


def _validate(learner: Learner) -> float | None:
    """Return rank 0's validation score, so that every rank makes the same decision."""
    learner.eval()
    score = learner.validate()
    learner.train()
    return broadcast_object(score)


def _track_best(learner: Learner, state: LoopState) -> None:
    """Validate, and copy the weights if their score is the best so far."""
    score = _validate(learner)
    assert score is not None, "keep_best needs a validation score"
    state.curves.setdefault("val_score", []).append((state.update, score))
    if state.best_score is None or score > state.best_score:
        state.best_score = score
        state.best_weights = {name: value.clone() for name, value in learner.state_dict().items()}
