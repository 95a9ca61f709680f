"""Opens the device that Ray has given a worker."""

import socket

import ray
import torch

from surg.cores import usable_cores
from surg.errors import UserError
from surg.execution.resources import WorkerResources


def open_device(resources: WorkerResources) -> torch.device:
    """Set this worker's threads, and return its device.

    Raises:
        UserError: It was given a GPU that does not work. On the CPU it would hold up the sweep.
    """
    torch.set_num_threads(min(max(resources.cpus, 1), usable_cores()))
    return open_gpu() if resources.gpus else torch.device("cpu")


def open_gpu() -> torch.device:
    from ray.train.torch import get_device

    try:
        torch.cuda.init()
        device: torch.device = get_device()
        torch.cuda.set_device(device)
        torch.ones(1, device=device).add(1).item()  # a kernel needs a torch built for this GPU
    except (RuntimeError, AssertionError) as error:  # the latter if torch was built without CUDA
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"CUDA does not work on the node {socket.gethostname()} "
            f"({ray.util.get_node_ip_address()}): {cause}\n"
            "Fix or remove that node, or use --gpu-share 0 to train on CPUs."
        ) from error
    return device
