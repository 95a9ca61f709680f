"""Runs one update: the forward pass, the backward pass and the optimiser's step."""

import torch
from torch import Tensor

from surg.engine.user_code.importer import is_from_user_file
from surg.training.device import autocast
from surg.training.distributed import GradientAverager, shard_batch, world_size
from surg.training.learner import Batch, Learner, TrainingContext
from surg.training.muon import Muon
from surg.training.schedule import Schedule

# Capture needs the optimiser's state, and cuDNN's choice of kernels, to exist already.
WARM_UP_UPDATES = 3


def _build_optimizer(
    learner: Learner, schedule: Schedule, device: torch.device
) -> torch.optim.Optimizer:
    on_gpu = device.type == "cuda"
    groups = []
    for group in learner.parameter_groups():
        trainable = [parameter for parameter in group.parameters if parameter.requires_grad]
        if not trainable:
            continue
        groups.append(
            {
                "params": trainable,
                "lr_scale": group.lr_scale,
                "is_classifier": group.is_classifier,
                "weight_decay": schedule.weight_decay if group.weight_decay else 0.0,
                # A CUDA graph can only see a new learning rate if that is a tensor on the GPU.
                "lr": torch.zeros((), device=device) if on_gpu else 0.0,
            }
        )
    if schedule.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=0.9, nesterov=True, fused=True)
    optimizer_class = Muon if schedule.optimizer == "muon" else torch.optim.AdamW
    return optimizer_class(groups, fused=True, capturable=on_gpu)


class Updater:
    """Owns the optimiser. On a single GPU, it captures an update as a CUDA graph and replays it."""

    def __init__(self, learner: Learner, schedule: Schedule, context: TrainingContext) -> None:
        self.optimizer = _build_optimizer(learner, schedule, context.device)
        self._learner = learner
        self._context = context
        self._on_gpu = context.device.type == "cuda"
        self._averager = GradientAverager(context.device)
        # A user's own code may read values on the host, which a graph cannot capture.
        has_user_code = any(map(is_from_user_file, learner.modules()))
        self._replayable = learner.replayable and not has_user_code
        self._warm_ups_done = 0
        self._stream = torch.cuda.Stream(context.device) if self._on_gpu else None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._graph_inputs: Batch = {}
        self._graph_losses: dict[str, Tensor] = {}

    def update(self, batch: Batch, learning_rate: float) -> dict[str, Tensor]:
        """Train on a global batch, and return this rank's losses.

        They stay on the device, and the next call may overwrite them.
        """
        self._set_learning_rate(learning_rate)
        batch = {name: self._to_device(tensor) for name, tensor in shard_batch(batch).items()}
        if self._stream is None or not self._replayable or world_size() > 1:
            return self._run(batch)
        if self._warm_ups_done < WARM_UP_UPDATES:
            return self._warm_up(batch, self._stream)
        if self._graph is None:
            self._graph = self._capture(batch, self._stream)
        for name, tensor in batch.items():
            self._graph_inputs[name].copy_(tensor)
        self._graph.replay()
        return self._graph_losses

    def _set_learning_rate(self, learning_rate: float) -> None:
        for group in self.optimizer.param_groups:
            if self._on_gpu:
                group["lr"].fill_(learning_rate * group["lr_scale"])
            else:
                group["lr"] = learning_rate * group["lr_scale"]

    def _to_device(self, tensor: Tensor) -> Tensor:
        if self._on_gpu and tensor.is_cpu:
            tensor = tensor.pin_memory()
        return tensor.to(self._context.device, non_blocking=True)

    def _warm_up(self, batch: Batch, stream: torch.cuda.Stream) -> dict[str, Tensor]:
        """Run an update eagerly, on the stream that will be captured."""
        self._warm_ups_done += 1
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            losses = self._run(batch)
        torch.cuda.current_stream().wait_stream(stream)
        return losses

    def _capture(self, batch: Batch, stream: torch.cuda.Stream) -> torch.cuda.CUDAGraph:
        """Record an update as a graph, without running it."""
        self._graph_inputs = {name: tensor.clone() for name, tensor in batch.items()}
        graph = torch.cuda.CUDAGraph()
        self.optimizer.zero_grad()
        with torch.cuda.graph(graph, stream=stream):
            self._graph_losses = self._run(self._graph_inputs)
        return graph

    def _run(self, batch: Batch) -> dict[str, Tensor]:
        self.optimizer.zero_grad()
        with autocast(self._context.device, self._context.precision):
            losses = self._learner.losses(batch)
        total = torch.stack([loss.float() for loss in losses.values()]).sum()
        total.backward()
        self._averager.average(self._learner.parameters())
        self._learner.after_backward()
        self.optimizer.step()
        self._learner.after_update()
        return {name: loss.detach().float() for name, loss in losses.items()}
