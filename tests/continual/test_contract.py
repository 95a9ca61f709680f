"""Tests that every method must pass. They run on each built-in method and installed plug-in."""

import itertools

import numpy as np
import pytest
import torch
from pydantic import ValidationError
from torch.utils._python_dispatch import TorchDispatchMode

from surg.continual.methods import find_method
from surg.continual.trainer import train_step
from surg.data.store.dataset import IGNORE
from surg.models.build import BACKBONE_FILE, HEAD_FILE, load_model, save_model
from surg.training import loop
from surg.training.device import autocast
from tests.continual.toys import (
    SIZE,
    TRAINED_METHODS,
    random_images,
    toy_plan,
    untrained,
    weights_of,
)

CPU = torch.device("cpu")
VARIANTS = {name: (name, {}) for name in TRAINED_METHODS} | {
    "cat_sd-with-replay": ("cat_sd", {"replay": 2}),
    "ewf-on-plop": ("ewf", {"loss": "plop"}),
    "nest-on-plop": ("nest", {"loss": "plop"}),
}


@pytest.fixture(params=VARIANTS)
def plan(request):
    return toy_plan(*VARIANTS[request.param])


def first_batch(learner):
    return learner.batch(np.arange(2), np.random.default_rng(0))


def backward(learner, batch, precision="float32"):
    learner.train().zero_grad()
    with autocast(CPU, precision):
        losses = learner.losses(batch)
    sum(losses.values()).backward()
    learner.after_backward()
    return losses


def assert_finite(learner, losses):
    gradients = [weight.grad for weight in learner.parameters() if weight.requires_grad]
    assert all(loss.shape == () and loss.dtype == torch.float32 for loss in losses.values())
    assert all(values.isfinite().all() for values in [*losses.values(), *gradients])


def test_every_built_in_method_is_found():
    names = "ft ewc lwf lwf_mc ilt mib plop ewf rcil cat_sd mbs nest offline"
    assert set(names.split()) <= set(TRAINED_METHODS)


def test_gradients_are_finite_on_degenerate_batches(trainer, plan):
    for stages in (plan[:1], plan[:2]):
        learner = trainer.learner(stages)
        newest = len(stages[-1].stage.step.channels) - 1
        for label in (newest, 0, IGNORE):
            batch = first_batch(learner)
            batch["labels"].fill_(label)
            assert_finite(learner, backward(learner, batch))


@pytest.mark.parametrize(("size", "precision"), [((33, 75), "float32"), ((70, 32), "bfloat16")])
def test_any_shape_and_precision_trains(trainer, plan, size, precision):
    learner = trainer.learner(plan[:2], precision=precision)
    if "images" in learner.method.lesson.carried:
        size = SIZE  # exemplars have the size of the frames that they came from
    batch = first_batch(learner)
    batch["images"] = random_images(*size)
    batch["labels"] = torch.zeros(2, *size, dtype=torch.uint8)
    batch["labels"][:, 5:20, 3:9] = 3
    assert_finite(learner, backward(learner, batch, precision))


def test_the_saved_model_is_plain_and_gives_identical_logits(trainer, plan, tmp_path):
    model = trainer.train(plan).model
    layers = [(name, type(layer)) for name, layer in model.named_modules()]
    assert layers == [(name, type(layer)) for name, layer in untrained(5).named_modules()]
    assert all(weight.requires_grad for weight in model.parameters())
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in model.modules())
    save_model(tmp_path, model)
    reloaded = load_model(tmp_path / BACKBONE_FILE, tmp_path / HEAD_FILE, CPU)
    images = random_images(32, 48)
    with torch.no_grad():
        assert torch.equal(reloaded(images).logits, model(images).logits)


def test_no_two_methods_learn_the_same_weights(trainer):
    weights = {
        name: weights_of(trainer.train(toy_plan(*variant)).model)
        for name, variant in VARIANTS.items()
    }
    pairs = itertools.combinations(weights, 2)
    assert [(a, b) for a, b in pairs if torch.allclose(weights[a], weights[b])] == []


def numeric_options():
    """Yield the method's name and the option's, for each numeric option of each method."""
    for name in TRAINED_METHODS:
        for option, value in find_method(name)[0].Config().model_dump().items():
            if isinstance(value, int | float) or value is None:
                yield name, option


# For options that have no effect at 0, or none on their own: other options to set, and the value.
OTHER_VALUES = {
    ("plop", "min_threshold"): ({}, 1.0),
    ("mbs", "confidence"): ({}, 0.01),
    ("mbs", "features"): ({"background_floor": 0}, 0),
    ("cat_sd", "old_temperature"): ({"replay": 2}, 1.0),
}


@pytest.mark.parametrize(("name", "option"), list(numeric_options()))
def test_each_term_and_option_changes_the_update(trainer, name, option):
    config = find_method(name)[0].Config
    toggled = 0 if getattr(config(), option) else 1
    other_options, value = OTHER_VALUES.get((name, option), ({}, toggled))
    try:
        config(**{option: value})
    except ValidationError:
        value = 0.5
    default, changed = (
        weights_of(trainer.train(toy_plan(name, options)[:2]).model)
        for options in (other_options, other_options | {option: value})
    )
    assert not torch.allclose(default, changed)


def test_a_resumed_training_matches_an_uninterrupted_one(trainer, plan, tmp_path, monkeypatch):
    monkeypatch.setenv(loop.CHECKPOINT_VARIABLE, "1e-9")
    checkpoint, reported = tmp_path / "checkpoint", []

    def interrupt(label, done, total):
        if label == "training" and done == 2:
            raise KeyboardInterrupt

    def watch(label, done, total):
        if label == "training":
            reported.append(done)

    with pytest.raises(KeyboardInterrupt):
        train_step(trainer.learner(plan, checkpoint=checkpoint, report=interrupt))
    resumed = train_step(trainer.learner(plan, checkpoint=checkpoint, report=watch))
    uninterrupted = trainer.train(plan)
    assert reported == [2, 3]
    assert torch.equal(weights_of(resumed.model), weights_of(uninterrupted.model))
    torch.testing.assert_close(resumed.carried, uninterrupted.carried, rtol=0, atol=0)


class OperationRecorder(TorchDispatchMode):
    """Records each operation, with the shapes and host values that a CUDA graph would fix."""

    HOST_OPERATIONS = ("local_scalar", "nonzero", "masked_select", "lift_fresh", "bincount",
                       "unique", "equal")  # fmt: skip

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.__name__
        assert not any(part in name for part in self.HOST_OPERATIONS), name
        if name.startswith(("index.", "index_put")):
            assert all(index is None or index.dtype != torch.bool for index in args[1]), name
        fixed = [a.shape if torch.is_tensor(a) else a for a in args if not isinstance(a, list)]
        self.calls.append((name, fixed))
        return operation(*args, **kwargs or {})


def test_a_replayable_update_runs_the_same_operations_on_any_batch(trainer, plan):
    learner = trainer.learner(plan[:2])
    if not learner.replayable:
        pytest.skip("the method asks to run eagerly")
    batches = [first_batch(learner), first_batch(learner)]
    batches[1]["labels"].fill_(0)
    addresses = [values.data_ptr() for values in learner.state_dict().values()]
    recorders = [OperationRecorder(), OperationRecorder()]
    for recorder, batch in zip(recorders, batches, strict=True):
        with recorder:
            backward(learner, batch)
    assert recorders[0].calls == recorders[1].calls
    assert addresses == [values.data_ptr() for values in learner.state_dict().values()]
