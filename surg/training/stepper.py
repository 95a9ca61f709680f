"""One optimiser step: eager on a CPU, replayed as a CUDA graph on a GPU."""

import torch
from torch import Tensor

from surg.training.device import autocast
from surg.training.learner import Batch, Learner, TrainingContext
from surg.training.ranks import average_gradients, own_rows, world_size
from surg.training.schedule import Schedule

# Capture needs the optimiser's state, and cuDNN's choice of kernels, to exist already.
EAGER_STEPS_BEFORE_CAPTURE = 3


class Stepper:
    def __init__(self, learner: Learner, schedule: Schedule, session: TrainingContext) -> None:
        self._learner, self._session = learner, session
        self._on_gpu = session.device.type == "cuda"
        groups = [
            {
                "params": trained,
                "lr_scale": group.lr_scale,
                "weight_decay": schedule.weight_decay * group.weight_decay,
                # A graph reads the rate from the device.
                "lr": torch.zeros((), device=session.device) if self._on_gpu else 0.0,
            }
            for group in learner.parameter_groups()
            if (trained := [weight for weight in group.parameters if weight.requires_grad])
        ]
        self.optimizer: torch.optim.Optimizer = (
            torch.optim.SGD(groups, momentum=0.9, nesterov=True, fused=True)
            if schedule.optimizer == "sgd"
            else torch.optim.AdamW(groups, fused=True, capturable=self._on_gpu)
        )
        self._eager_steps = 0
        self._graph: torch.cuda.CUDAGraph | None = None
        self._stream = torch.cuda.Stream(session.device) if self._on_gpu else None
        self._inputs: Batch = {}
        self._outputs: dict[str, Tensor] = {}

    def __call__(self, batch: Batch, rate: float) -> dict[str, Tensor]:
        """Train on the batch. The losses stay on the device, and are valid until the next call."""
        for group in self.optimizer.param_groups:
            if self._on_gpu:
                group["lr"].fill_(rate * group["lr_scale"])
            else:
                group["lr"] = rate * group["lr_scale"]
        batch = {name: self._to_device(tensor) for name, tensor in own_rows(batch).items()}
        if self._stream is None or not self._learner.replayable or world_size() > 1:
            return self._step(batch)
        if self._eager_steps < EAGER_STEPS_BEFORE_CAPTURE:
            return self._warm_up(batch, self._stream)
        if self._graph is None:
            self._inputs = {name: tensor.clone() for name, tensor in batch.items()}
            self._graph = torch.cuda.CUDAGraph()
            self.optimizer.zero_grad()
            with torch.cuda.graph(self._graph, stream=self._stream):
                self._outputs = self._step(self._inputs)
        for name, tensor in batch.items():
            self._inputs[name].copy_(tensor)
        self._graph.replay()
        return self._outputs

    def _to_device(self, tensor: Tensor) -> Tensor:
        if self._on_gpu and tensor.is_cpu:
            tensor = tensor.pin_memory()
        return tensor.to(self._session.device, non_blocking=True)

    def _warm_up(self, batch: Batch, stream: torch.cuda.Stream) -> dict[str, Tensor]:
        self._eager_steps += 1
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            losses = self._step(batch)
        torch.cuda.current_stream().wait_stream(stream)
        return losses

    def _step(self, batch: Batch) -> dict[str, Tensor]:
        self.optimizer.zero_grad()
        with autocast(self._session.device, self._session.precision):
            losses = self._learner.losses(batch)
        torch.stack([loss.float() for loss in losses.values()]).sum().backward()
        average_gradients(self._learner.parameters())
        self._learner.after_backward()
        self.optimizer.step()
        return {name: loss.detach().float() for name, loss in losses.items()}
