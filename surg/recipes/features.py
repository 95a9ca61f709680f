"""The `features` stage, which runs a frozen encoder once on each training and validation frame."""

import json
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Self

import numpy as np
import torch
from xxhash import xxh3_128_hexdigest

from surg.data.store.dataset import Dataset
from surg.data.store.frames import Frames, Rows
from surg.engine.stage import Plan
from surg.models.build import (
    BACKBONE_FILE,
    complete_encoder_spec,
    load_encoder,
    new_encoder,
    save_encoder,
)
from surg.models.network import Encoder, EncoderSpec
from surg.models.settings import Architecture, BackboneName, ModelSettings
from surg.pipeline.stage import Node, Stage, StageJob
from surg.recipes.decode import DataSettings, load_frames
from surg.settings import ExternalInput
from surg.training.device import Precision, autocast, float32_inference
from surg.training.stored_features import (
    FrozenEncoder,
    bytes_per_frame,
    frames_per_pass,
    load_features,
    save_frame_features,
)

FEATURES = "features"  # the node's name, and its role as a parent
# The nodes that need the encoder or its features. A step's or a round's number may follow the name.
MODEL_NODES = (
    *("base", "train", "incremental", "memory", "replay", "blend", "rebalance"),
    *("postprocess", "evaluate"),
)
INDEX_FILE = "index.json"  # the name of each frame's file, or null for a test frame


class Features(Stage):
    """Stores a frozen encoder, and a file of its maps for each frame.

    A file is named by its frame's pixels, so other datasets and splits with that frame share it.
    """

    version = 1
    checkpoints = (BACKBONE_FILE,)

    precision: Precision  # for training frames; scoring is always float32

    @abstractmethod
    def build_encoder(self, job: StageJob) -> Encoder:
        """Return the encoder, with its weights."""

    @abstractmethod
    def encoder_spec(self) -> EncoderSpec:
        """Return the encoder's spec, without loading its weights."""

    def for_all_folds(self) -> Self:
        return self.model_copy(update={"precision": "float32"})  # some fold scores each frame

    def run(self, job: StageJob) -> None:
        assert job.shared_files is not None
        frames = load_frames(job)
        encoder_file = job.folder / BACKBONE_FILE
        save_encoder(encoder_file, self.build_encoder(job))

        index: list[str | None] = [None] * len(frames.split)
        missing: dict[Precision, dict[Path, int]] = {"float32": {}, "bfloat16": {}}  # file → row
        for split, precision in (("train", self.precision), ("val", "float32")):
            for row in frames.rows(split).tolist():
                pixels = frames.images(np.array([row]))
                index[row] = name = f"{xxh3_128_hexdigest(pixels)}-{precision}.safetensors"
                path = job.folder / name
                if not (path.exists() or job.shared_files.reuse(path)):
                    missing[precision][path] = row
        (job.folder / INDEX_FILE).write_text(json.dumps(index), "utf-8")

        total = sum(len(rows) for rows in missing.values())
        job.metrics["computed_frames"] = total
        encoder = load_encoder(encoder_file, job.workspace.device)
        done = 0
        for precision, rows_by_file in missing.items():
            for path in _write_features(encoder, frames, rows_by_file, precision):
                job.shared_files.add(path)
                done += 1
                job.report(job.name, done, total)


def _write_features(
    encoder: Encoder, frames: Frames, rows_by_file: dict[Path, int], precision: Precision
) -> Iterator[Path]:
    """Compute and write these frames' features, and yield each file once it is complete."""
    device = encoder.mean.device
    for paths in batched(rows_by_file, frames_per_pass(device)):
        rows = np.array([rows_by_file[path] for path in paths])
        with float32_inference(), autocast(device, precision):
            maps = encoder.encode(torch.from_numpy(frames.images(rows)).to(device))
        for index, path in enumerate(paths):
            save_frame_features(path, [feature_map[index] for feature_map in maps])
            yield path


class PretrainedFeatures(Features):
    """The features of the encoder that the `model` section names."""

    backbone: BackboneName
    size: tuple[int, int]
    weights: ExternalInput | None

    @property
    def architecture(self) -> Architecture:
        return Architecture(backbone=self.backbone, frozen=True)

    def classes_used(self) -> list[type]:
        return [*super().classes_used(), self.architecture.encoder_class()]

    def build_encoder(self, job: StageJob) -> Encoder:
        return new_encoder(self.architecture, self.weights, self.size)

    def encoder_spec(self) -> EncoderSpec:
        return complete_encoder_spec(self.architecture, self.size)


def with_features(
    plan: Plan, dataset: Dataset, data: DataSettings, model: ModelSettings, precision: Precision
) -> Plan:
    """Return the plan with a `features` stage, if the encoder is frozen."""
    if not model.frozen:
        return plan
    stage = PretrainedFeatures(
        backbone=model.backbone, size=data.size, weights=model.weights_source(), precision=precision
    )
    return insert_features(plan, stage, dataset, data)


def insert_features(plan: Plan, stage: Features, dataset: Dataset, data: DataSettings) -> Plan:
    """Add the stage before the first node that runs a model, and make it a parent of each."""
    frame_count = sum(split != "test" for split in dataset.splits(data.fold))
    expected_bytes = partial(_total_size, stage, frame_count)  # a plan must be picklable
    nodes: Plan = []
    features = Node(FEATURES, stage, {"data": "data"}, expected_bytes=expected_bytes)
    for node in plan:
        if node.name.startswith(MODEL_NODES):
            if features not in nodes:
                nodes.append(features)
            node = replace(node, parents=node.parents | {FEATURES: FEATURES})
        nodes.append(node)
    return nodes


def _total_size(stage: Features, frame_count: int) -> int:
    return frame_count * bytes_per_frame(stage.encoder_spec())


def frozen_encoder(job: StageJob) -> FrozenEncoder:
    """Return an encoder that answers from the parent `features`."""
    entry = job.parents[FEATURES]
    workspace = job.workspace
    index = json.loads(entry.path(INDEX_FILE).read_bytes())

    def real_encoder() -> Encoder:
        key = ("encoder", entry.outputs[BACKBONE_FILE])
        return workspace.get_or_load(
            key, lambda: load_encoder(entry.path(BACKBONE_FILE), workspace.device)
        )

    def stored_maps(rows: Rows) -> list[torch.Tensor]:
        if all(index[row] for row in rows):
            return load_features([entry.path(index[row]) for row in rows])
        images = torch.from_numpy(load_frames(job).images(rows))  # test frames have no files
        with float32_inference():
            return real_encoder().encode(images.to(workspace.device))

    return FrozenEncoder(real_encoder, stored_maps)
