"""Tests what methods do besides their losses: initialisation, thresholds, fusion and folding."""

import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.stats import entropy
from torch import nn

from surg.continual.branches import BranchPair, ParallelBranches
from surg.continual.exemplars import paste_exemplars
from surg.continual.methods.nest import RowTuner, feature_importance
from surg.continual.pod import PreActivationHooks
from surg.continual.trainer import train_step
from surg.models.build import new_model
from surg.models.settings import Architecture
from surg.training.loop import fit
from tests.continual.toys import random_images, toy_plan, wave, weights_of

BACKBONES = ["test_resnet", "test_efficientnet", "tf_mobilenetv3_small_minimal_100", "test_byobnet"]


def all_frames(context):
    return context.read(np.arange(context.frame_count))


def train(learner):
    fit(learner, learner.method.lesson.schedule, learner.method.lesson.training)


def test_mib_starts_by_splitting_the_background_probability(trainer):
    context = trainer.learner(toy_plan("mib", task="2-2")).method.lesson
    images = random_images(32, 48)
    before = context.teacher(images).logits.softmax(1)
    after = context.student.eval()(images).logits.softmax(1)
    torch.testing.assert_close(after[:, 1:3], before[:, 1:])
    torch.testing.assert_close(after[:, [0, 3, 4]], before[:, [0, 0, 0]] / 3)


def test_mbs_starts_new_rows_as_background(trainer):
    context = trainer.learner(toy_plan("mbs", task="2-2")).method.lesson
    images = random_images(32, 48)
    expected = context.teacher(images).logits[:, [0, 1, 2, 0, 0]]
    torch.testing.assert_close(context.student.eval()(images).logits, expected)


def test_plop_thresholds_are_the_medians_over_background(trainer):
    plop = trainer.learner(toy_plan("plop", base={"min_updates": 25})[:2]).method
    images, labels = all_frames(plop.lesson)
    probabilities = (
        plop.lesson.teacher(images).logits.softmax(1).permute(0, 2, 3, 1)[labels == 0].numpy()
    )
    entropies = entropy(probabilities, axis=1) / (3 * math.log(3) * math.log(4))
    by_class = [entropies[probabilities.argmax(1) == channel] for channel in range(3)]
    medians = [np.median(values) if len(values) else 0.001 for values in by_class]
    assert sum(median > 0.03 for median in medians) >= 2
    assert plop.thresholds.tolist() == pytest.approx(medians, abs=0.01)  # a bin's width


def test_pod_reads_stages_before_their_relu(trainer):
    model = copy.deepcopy(trainer.train(toy_plan("ft")[:1]).model)
    images = random_images(32, 48)
    plain = model(images)
    hooks = PreActivationHooks(model.backbone)
    for recorded, stage in zip(hooks.maps(model(images)), plain.stages, strict=False):
        assert recorded.min() < 0
        assert torch.equal(recorded.relu(), stage)


def test_ewc_follows_autograd_and_keeps_the_penalty_out_of_its_estimate(trainer):
    learner = trainer.learner(toy_plan("ewc")[:2])
    ewc, weights = learner.method, dict(learner.student.named_parameters())
    with torch.no_grad():
        for weight in weights.values():
            weight += 0.01 * torch.randn_like(weight)
    penalty = 0
    for name, before in ewc.lesson.teacher.named_parameters():
        fisher = ewc.lesson.carried[name]
        scaled = ((fisher - fisher.min()) / (fisher.max() - fisher.min())).nan_to_num()
        penalty += 500 * (scaled * (weights[name][: len(before)] - before) ** 2).sum()
    penalty_gradients = torch.autograd.grad(penalty, list(weights.values()))
    losses = learner.losses(learner.batch(np.arange(2), np.random.default_rng(0)))
    sum(losses.values()).backward()
    plain = {name: weight.grad.clone() for name, weight in weights.items()}
    learner.after_backward()
    assert losses["penalty"].item() == pytest.approx(penalty.item(), rel=1e-4)
    for (name, weight), penalty_gradient in zip(weights.items(), penalty_gradients, strict=True):
        torch.testing.assert_close(
            weight.grad, plain[name] + penalty_gradient, rtol=1e-4, atol=1e-4
        )
        before = torch.ones_like(weight)
        before[: len(ewc.lesson.carried[name])] = ewc.lesson.carried[name]
        torch.testing.assert_close(ewc.carry()[name], 0.9 * plain[name] ** 2 + 0.1 * before)


def test_ewc_trains_the_base_step_as_ft_does(trainer):
    ewc, ft = (trainer.train(toy_plan(name)[:1]) for name in ("ewc", "ft"))
    assert torch.equal(weights_of(ewc.model), weights_of(ft.model))
    assert all((fisher >= 0.99e-3).all() for fisher in ewc.carried.values())  # ones × 0.1³


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_ewf_freezes_old_rows_and_fuses_the_rest(trainer, optimizer):
    learner = trainer.learner(toy_plan("ewf", optimizer=optimizer, weight_decay=0.1)[:2])
    classifier, teacher = learner.student.head.classifier, learner.method.lesson.teacher
    start = [classifier.weight.clone(), classifier.bias.clone()]
    train(learner)
    rows, bias = classifier.weight.clone(), classifier.bias.clone()
    for before, after in zip(start, (rows, bias), strict=True):
        assert torch.equal(after[:3], before[:3])
        assert not torch.equal(after[3], before[3])
    trained = copy.deepcopy(learner.student.state_dict())
    fused = learner.method.finish().state_dict()
    for name, before in teacher.state_dict().items():
        if before.is_floating_point() and "classifier" not in name:
            torch.testing.assert_close(fused[name], before + 0.5 * (trained[name] - before))  # √¼
    assert torch.equal(fused["head.classifier.weight"], rows)
    bias[0] += 0.5 * math.log(2)  # MiB's shift of the background is a change like any other
    torch.testing.assert_close(fused["head.classifier.bias"], bias)


def test_branches_are_mixed_per_channel_in_three_equally_likely_ways():
    torch.manual_seed(0)
    pair = BranchPair(nn.Conv2d(1, 3000, 1), nn.BatchNorm2d(3000))
    for branch, level in ((pair.first, 0), (pair.second, 1)):
        nn.init.zeros_(branch.norm.weight)
        nn.init.constant_(branch.norm.bias, level)
    mixed = pair(torch.randn(2, 1, 2, 2))
    values, counts = mixed[0, :, 0, 0].unique(return_counts=True)
    assert (mixed == mixed[:1, :, :1, :1]).all()
    assert values.tolist() == [0, 0.5, 1]
    assert counts.tolist() == pytest.approx([1000] * 3, abs=100)
    assert (pair.eval()(torch.randn(2, 1, 2, 2)) == 0.5).all()


@pytest.mark.parametrize("backbone", BACKBONES)
@torch.no_grad()
def test_branches_fold_exactly(backbone):
    torch.manual_seed(0)
    model = new_model(Architecture(backbone=backbone, channels=8), None, 3, (32, 32))
    images = random_images(48, 64)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1  # so that one pass sets the statistics
            layer.weight.uniform_(0.5, 1.5)
    model(images)
    plain = model.eval()(images).logits
    branches = ParallelBranches(model)
    assert torch.equal(model.eval()(images).logits, plain)
    assert any(isinstance(layer, BranchPair) for layer in model.backbone.modules())
    for values in branches.second_branches.state_dict().values():
        if values.is_floating_point():
            values *= 1 + 0.1 * torch.rand_like(values)
    branched = model(images).logits
    assert not torch.allclose(branched, plain, atol=1e-2)
    branches.fold(map(model, [images]))
    assert not any(isinstance(layer, BranchPair) for layer in model.modules())
    torch.testing.assert_close(model(images).logits, branched, rtol=1e-3, atol=1e-3)


@torch.no_grad()
def test_a_folded_norm_can_go_on_training(trainer):
    """Rebalancing trains the head's norms, which must then not undo the fold."""
    learner = trainer.learner(toy_plan("rcil", base={"batch_size": 8})[:1])
    model = learner.method.finish()
    coarse = model.backbone(all_frames(learner.method.lesson)[0])[-1]
    for block in model.head.branches:
        stored = block.eval()(coarse)
        torch.testing.assert_close(block.train()(coarse), stored, rtol=0.02, atol=1e-3)


@torch.no_grad()
def test_rcil_freezes_the_fold_and_resumes_its_second_branch(trainer):
    plan = toy_plan("rcil")[:2]
    with torch.enable_grad():
        base, learner = trainer.train(plan[:1]), trainer.learner(plan)
        torch.testing.assert_close(learner.method.carry(), base.carried, rtol=0, atol=0)
        train(learner)
    block, before = learner.student.head.branches[1], base.model.head.branches[1]
    maps = torch.randn(2, before.conv.in_channels, 4, 4)
    frozen = block.train().conv.first(block.depthwise(maps)).relu()
    torch.testing.assert_close(frozen, before(maps))
    assert not any(map(torch.equal, learner.method.carry().values(), base.carried.values()))


@pytest.mark.parametrize("shift", [0, 0.3])  # a linear decoder's features can be negative
def test_nest_importance_is_a_mean_over_the_pixels_of_each_new_class(trainer, shift):
    context = trainer.learner(toy_plan("ft", task="2-2")).method.lesson
    context.teacher.head.decode.register_forward_hook(lambda _, __, features: features - shift)
    images, labels = all_frames(context)
    output, rows = context.teacher(images), context.teacher.head.classifier.weight.flatten(1)
    features, probabilities = (
        F.interpolate(maps, scale_factor=4).permute(0, 2, 3, 1)
        for maps in (output.features, output.coarse_logits.softmax(1))
    )
    importance = feature_importance(context)
    assert importance.any()
    for new, old in np.ndindex(2, 3):
        mask = labels == 3 + new
        contributions = probabilities[mask][:, [old]] * (features[mask] * rows[old] > 0)
        torch.testing.assert_close(importance[new, old], contributions.mean(0))


def test_nest_writes_combined_rows_at_the_old_scale(trainer):
    context = trainer.learner(toy_plan("mib", task="2-2")).method.lesson
    weight, bias = (
        tensor.detach().numpy() for tensor in context.student.head.classifier.parameters()
    )
    old, importance = weight[:3, :, 0, 0].copy(), wave((2, 3, 8), 0.9).abs().float()
    tuner = RowTuner(context, importance)
    tuner.background_scale.data *= 3
    tuner.copy_to_student()
    mixes = importance.sum(2).softmax(1).numpy()
    new = [sum(mixes[c, j] * importance[c, j].numpy() * old[j] for j in range(3)) for c in (0, 1)]
    scale = np.linalg.norm(old, axis=1).mean() / np.linalg.norm(new, axis=1).mean()
    np.testing.assert_allclose(weight[..., 0, 0], [*old, *scale * np.array(new)], atol=1e-6)
    assert np.linalg.norm(bias[3:]) == pytest.approx(np.linalg.norm(bias[:3]))


def test_nest_tunes_only_its_own_rows_and_lowers_their_loss(trainer):
    context = trainer.learner(
        toy_plan("mib", task="2-2", min_updates=15, classifier_lr_scale=10)
    ).method.lesson
    before = weights_of(context.teacher), weights_of(context.student)
    tuner = RowTuner(context, feature_importance(context))
    batch = tuner.batch(np.arange(context.frame_count), None)
    start = tuner.losses(batch)["cross_entropy"]
    fit(tuner, context.schedule, context.training)
    assert tuner.losses(batch)["cross_entropy"] < 0.95 * start
    assert all(map(torch.equal, before, (weights_of(context.teacher), weights_of(context.student))))


def test_nest_copes_with_a_class_without_any_positive_evidence(trainer):
    context = trainer.learner(toy_plan("mib", task="2-2")).method.lesson
    RowTuner(context, torch.zeros(2, 3, 8)).copy_to_student()
    assert weights_of(context.student).isfinite().all()


def test_exemplars_hold_one_instrument_and_are_pasted_on_background_only(trainer):
    stored = train_step(trainer.learner(toy_plan("cat_sd", {"replay": 2})[:2])).carried
    assert sorted(stored["labels"].amax((1, 2)).tolist()) == [1, 1, 2, 2, 3, 3]
    assert torch.equal(stored["images"].any(3).bool(), stored["labels"] > 0)
    images, labels = random_images(32, 48), torch.zeros(2, 32, 48, dtype=torch.long)
    labels[:, ::2] = 4
    one = {name: values[:1] for name, values in stored.items()}
    new_images, new_labels = paste_exemplars(one, images, labels)
    pasted = new_labels[1] != labels[1]
    assert pasted.any()
    assert torch.equal(pasted, (one["labels"][0] > 0) & (labels[1] == 0))
    assert torch.equal(new_images[1][pasted], one["images"][0][pasted])
    assert torch.equal(new_images[1][~pasted], images[1][~pasted])
    assert torch.equal(new_images[0], images[0])
