"""Tries a user's classes on two random frames, so that a mistake shows before any training."""

import copy
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from surg.continual.method import Method, StepContext
from surg.continual.methods import find_method
from surg.engine.stage import Plan
from surg.engine.user_code.files import describe, explain_errors
from surg.engine.user_code.importer import class_name_of, import_file, is_class_id, known_classes
from surg.errors import UserError
from surg.inference.user_code import standalone_class
from surg.models.build import grow_classifier, new_encoder, new_model
from surg.models.cpu_ops import use_channels_last
from surg.models.network import Decoder, Encoder, SegmentationModel
from surg.models.settings import Architecture
from surg.progress import console
from surg.recipes.features import PretrainedFeatures
from surg.recipes.train import Base, TrainStep
from surg.settings import ExternalInput
from surg.training.learner import TrainingContext
from surg.training.losses import find_loss, loss_weights

BATCH_SIZE = 2
ENCODER_KEY = "model.backbone"
DECODER_KEY = "model.decoder"
METHOD_KEY = "incremental.method"

_checked_methods: set[Hashable] = set()  # so that a sweep does not try each value of an option


def check_user_code(plan: Plan, size: tuple[int, int]) -> None:
    """Raise UserError if a user's class in the plan fails, or returns the wrong thing."""
    stages = [node.stage for node in plan]
    steps = {node.name: node.stage for node in plan if isinstance(node.stage, TrainStep)}
    base = next((stage for stage in stages if isinstance(stage, Base)), None)
    features = next((stage for stage in stages if isinstance(stage, PretrainedFeatures)), None)
    # The first two cover a step without a teacher, if the method trains one, and a step with one.
    method_steps = [stage for stage in steps.values() if is_class_id(stage.method)][:2]
    with torch.random.fork_rng([]):
        for name, stage in steps.items():
            for loss in filter(is_class_id, loss_weights(stage.schedule.loss)):
                _check_loss(f"{name.partition('-')[0]}.loss", loss, stage, size)
        for stage in method_steps:
            if find_method(stage.method)[0].losses is Method.losses:
                raise UserError(f"{METHOD_KEY}: {describe(stage.method)} must define `losses`.")

        if features:
            _check_encoder(features.architecture, features.weights, size)
        if base:  # teaching has none, since its model is a promoted one
            if not features:
                _check_encoder(base.architecture, base.weights, size)
            _check_decoder(base.architecture, len(base.step.channels), size)
            for stage in method_steps:
                case = (stage.method, stage.step, base.architecture, size)
                if case not in _checked_methods:
                    _check_method(stage, base.architecture, size)
                    _checked_methods.add(case)


@contextmanager
def _trying(
    key: str, class_id: str, problem: str = "fails on a batch of random frames"
) -> Iterator[None]:
    """Turn any error into a UserError that names the setting and the class."""
    with explain_errors(known_classes[class_id], f"{key}: {describe(class_id)} {problem}"):
        yield


def _wrong_result(key: str, class_id: str, function: str, expected: str, got: object) -> UserError:
    return UserError(
        f"{key}: `{function}` of {describe(class_id)} must return {expected}, "
        f"but it returns {_describe_value(got)}."
    )


def _describe_value(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_describe_value, value))}]"
    if isinstance(value, dict):
        items = (f"{name!r}: {_describe_value(item)}" for name, item in value.items())
        return f"{{{', '.join(items)}}}"
    return "None" if value is None else f"a value of type {type(value).__name__}"


def _is_map(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim == 4 and len(value) == BATCH_SIZE


def _is_scalar(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim == 0


def _random_frames(size: tuple[int, int]) -> Tensor:
    return torch.randint(256, (BATCH_SIZE, *size, 3), dtype=torch.uint8)


def _check_loss(key: str, class_id: str, stage: TrainStep, size: tuple[int, int]) -> None:
    channel_count = 1 + len(stage.step.new)  # old classes are merged into background
    logits = torch.randn(BATCH_SIZE, channel_count, *size, requires_grad=True)
    labels = torch.randint(channel_count, (BATCH_SIZE, *size))
    with _trying(key, class_id):
        value = find_loss(class_id)()(logits, labels)
    if not _is_scalar(value):
        raise _wrong_result(key, class_id, "forward", "a scalar tensor", value)
    if not value.requires_grad:
        raise UserError(
            f"{key}: the result of {describe(class_id)} has no gradient. Compute it from the "
            "logits without `argmax`, `detach` or `item`."
        )


@cache  # a sweep checks many configurations, mostly with the same model
def _check_encoder(
    architecture: Architecture, weights: ExternalInput | None, size: tuple[int, int]
) -> None:
    class_id = architecture.backbone
    if not is_class_id(class_id):
        return
    with _trying(ENCODER_KEY, class_id), torch.no_grad():
        encoder = new_encoder(architecture, weights, size).eval()
        use_channels_last(encoder)
        maps = encoder.extract(_random_frames(size).permute(0, 3, 1, 2) / 255)
    is_list_of_maps = isinstance(maps, list | tuple) and maps and all(map(_is_map, maps))
    if not is_list_of_maps:
        expected = "a list of feature maps, each batch × channels × height × width"
        raise _wrong_result(ENCODER_KEY, class_id, "extract", expected, maps)
    if any(earlier.shape[3] < later.shape[3] for earlier, later in pairwise(maps)):
        raise _wrong_result(ENCODER_KEY, class_id, "extract", "its finest map first", maps)
    _check_works_when_promoted(ENCODER_KEY, class_id, encoder)


@cache
def _check_decoder(architecture: Architecture, class_count: int, size: tuple[int, int]) -> None:
    """Raise UserError unless the decoder fits the encoder, if either is the user's."""
    images = _random_frames(size)
    class_id = architecture.decoder
    if not is_class_id(class_id):
        if is_class_id(architecture.backbone):
            problem = f"does not fit model.decoder={architecture.decoder}"
            with _trying(ENCODER_KEY, architecture.backbone, problem), torch.no_grad():
                new_model(architecture, None, class_count, size)(images)
        return

    with _trying(DECODER_KEY, class_id), torch.no_grad():
        model = new_model(architecture, None, class_count, size)
        features, _context = model.head.features_with_context(model.backbone(images))
    classifier = getattr(model.head, "classifier", None)
    if not isinstance(classifier, nn.Conv2d):
        raise UserError(
            f"{DECODER_KEY}: {describe(class_id)} has no classifier. "
            "Call `self.add_classifier(channels)` in its `__init__`."
        )
    if not _is_map(features) or features.shape[1] != classifier.in_channels:
        expected = f"one map, batch × {classifier.in_channels} channels × height × width"
        raise _wrong_result(DECODER_KEY, class_id, "features", expected, features)
    _check_works_when_promoted(DECODER_KEY, class_id, model.head)


def _check_works_when_promoted(key: str, class_id: str, original: Encoder | Decoder) -> None:
    """Raise UserError unless the part of the file that a promoted model holds can rebuild it."""
    try:
        standalone = standalone_class(class_id)
    except UserError as error:
        raise UserError(f"{key}: {error}") from error
    with _trying(key, class_id, "cannot be rebuilt in a promoted model"):
        rebuilt_class = getattr(import_file(standalone.file), class_name_of(class_id))
        rebuilt_class(original.spec).load_state_dict(original.state_dict())
    for module in standalone.uninstalled:
        console.print(
            f"{describe(class_id)} imports {module}, which is neither an installed package nor "
            "beside the file. Workers and users of the promoted model will need it too."
        )


def _check_method(stage: TrainStep, architecture: Architecture, size: tuple[int, int]) -> None:
    """Raise UserError if a method's losses for one batch fail, or are not scalars by name."""
    method_class, _version = find_method(stage.method)
    if method_class.carry is not Method.carry:  # it needs the state of a real training
        return
    step = stage.step
    student = new_model(architecture, None, step.old_channel_count, size)
    teacher: SegmentationModel | None = None
    if step.old:
        teacher = copy.deepcopy(student).eval().requires_grad_(False)
    grow_classifier(student.head, len(step.channels))

    images = _random_frames(size)
    labels = torch.randint(len(step.channels), (BATCH_SIZE, *size))
    labels[labels < step.old_channel_count] = 0
    context = StepContext(
        step=step,
        student=student,
        teacher=teacher,
        carried={},
        frame_count=BATCH_SIZE,
        read=lambda indices: (images[indices], labels[indices]),
        unlabelled=np.zeros((BATCH_SIZE, len(step.channels)), bool),
        schedule=stage.schedule,
        training=TrainingContext(seed=0),
    )
    with _trying(METHOD_KEY, stage.method):
        method = method_class(method_class.Config(**stage.options), context)
    try:
        method.prepare()
    except Exception:  # it may need real frames, so this proves nothing
        return
    with _trying(METHOD_KEY, stage.method):
        inputs, targets = method.inputs(images, labels)
        teacher_output = teacher(inputs) if teacher and method.needs_teacher else None
        losses = method.losses(student(inputs), teacher_output, targets)
    if not (isinstance(losses, dict) and losses and all(map(_is_scalar, losses.values()))):
        expected = "a dict of scalar tensors, by name"
        raise _wrong_result(METHOD_KEY, stage.method, "losses", expected, losses)
