"""The one training loop."""

import math
import os
import time

import numpy as np
import torch
from torch import Tensor

from surg.digests import derive_seed
from surg.engine.entry import Curves
from surg.training.checkpoint import History, load_checkpoint, save_checkpoint
from surg.training.learner import Batch, Learner, TrainingContext
from surg.training.ranks import (
    broadcast_object,
    copy_leader_state,
    is_rank_zero,
    rank_mean,
    shared_batch_norm,
)
from surg.training.schedule import Schedule, batch_indices
from surg.training.stepper import Stepper

CURVE_POINTS = 50
MOST_UPDATES_PER_POINT = 100
SECONDS_BETWEEN_CHECKPOINTS = 60.0
SHARE_SPENT_SAVING = 0.05  # a large model, or slow storage, lengthens that pause
CHECKPOINT_VARIABLE = "SURG_CHECKPOINT_SECONDS"


class DivergedError(FloatingPointError):
    """The loss is no longer a finite number."""


def fit(learner: Learner, schedule: Schedule, session: TrainingContext) -> Curves:
    """Train in place, and return the curves. An update's randomness depends on its number alone."""
    learner.to(session.device)
    copy_leader_state(learner)
    with shared_batch_norm(learner):
        history = _train(learner, schedule, session)
    if history.best_weights:
        learner.load_state_dict(history.best_weights)
    learner.zero_grad()
    learner.eval()
    return history.curves


def _train(learner: Learner, schedule: Schedule, session: TrainingContext) -> History:
    step = Stepper(learner, schedule, session)
    history = History()
    if session.checkpoint:
        history = load_checkpoint(session.checkpoint, learner, step.optimizer)
    chosen_pause = float(os.environ.get(CHECKPOINT_VARIABLE) or 0)
    pause = chosen_pause or SECONDS_BETWEEN_CHECKPOINTS
    updates = schedule.updates(learner.sample_count)
    per_point = min(math.ceil(updates / CURVE_POINTS), MOST_UPDATES_PER_POINT)
    # Epochs of a few updates would spend most of the time validating.
    per_validation = math.ceil(updates / max(schedule.epochs, 1))
    recent: list[Tensor] = []
    saved_at = time.monotonic()
    session.report(session.label, history.update, updates)
    learner.train()
    while history.update < updates:
        batch = _draw_batch(learner, schedule, session, history.update)
        losses = step(batch, schedule.rate(history.update, updates))
        recent.append(torch.stack(list(losses.values())))
        history.update += 1
        last = history.update == updates
        if learner.keep_best and (last or history.update % per_validation == 0):
            _keep_if_best(learner, history)
        pruner = session.pruner
        if (
            pruner
            and pruner.due(history.update, updates)
            and (score := _score(learner)) is not None
        ):
            pruner.check(history.update, updates, score)
        if last or history.update % per_point == 0:
            means = rank_mean(torch.stack(recent).mean(0)).tolist()  # the only wait for the device
            _record(history, dict(zip(losses, means, strict=True)), session.label)
            recent.clear()
            if session.checkpoint and is_rank_zero() and time.monotonic() > saved_at + pause:
                began = time.monotonic()
                save_checkpoint(session.checkpoint, learner, step.optimizer, history)
                session.checkpoint_saved()
                saved_at = time.monotonic()
                pause = chosen_pause or max(pause, (saved_at - began) / SHARE_SPENT_SAVING)
            session.report(session.label, history.update, updates)
    return history


def _draw_batch(
    learner: Learner, schedule: Schedule, session: TrainingContext, update: int
) -> Batch:
    seed = derive_seed(session.seed, update)
    # `torch.manual_seed` would also record a stack trace for each backend not yet started.
    torch.default_generator.manual_seed(seed)
    if session.device.type == "cuda":
        torch.cuda.manual_seed(seed)
    rng = np.random.default_rng(seed)
    if learner.sample_weights is None:
        indices = batch_indices(session.seed, update, schedule.batch_size, learner.sample_count)
    else:
        indices = rng.choice(learner.sample_count, schedule.batch_size, p=learner.sample_weights)
    return learner.batch(indices, rng)


def _record(history: History, losses: dict[str, float], label: str) -> None:
    total = sum(losses.values())
    if not math.isfinite(total):
        raise DivergedError(
            f"The loss of {label} became {total} by update {history.update}. Lower its rate."
        )
    points = {"loss": total}
    if len(losses) > 1:
        points |= {f"loss/{name}": value for name, value in losses.items()}
    for name, value in points.items():
        history.curves.setdefault(name, []).append((history.update, value))


def _score(learner: Learner) -> float | None:
    learner.eval()
    score = learner.validate()
    learner.train()
    return broadcast_object(score)  # every rank must decide alike


def _keep_if_best(learner: Learner, history: History) -> None:
    score = _score(learner)
    assert score is not None, "keep_best needs a validation score"
    history.curves.setdefault("val_score", []).append((history.update, score))
    if history.best_score is None or score > history.best_score:
        history.best_score = score
        history.best_weights = {name: value.clone() for name, value in learner.state_dict().items()}
