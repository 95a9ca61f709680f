"""Runs every kind of training stage for one update, and saves the gradients that it steps with.

python -m tests.training.two_ranks FOLDER RANK RANKS
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from surg.engine.entry import VIEWS
from surg.engine.stage import BaseJob
from surg.pipeline.runner import Runner
from tests.training.cases import CASES, plan_of, without_dropout


def main(folder, rank, ranks):
    torch.set_num_threads(1)
    if ranks > 1:
        dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=ranks)
    steps, gradients, runner = [], {}, Runner()

    def record(optimizer, *_):
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        steps.append(torch.cat([w.grad.flatten() for w in weights if w.grad is not None]))

    register_optimizer_step_pre_hook(record)
    register_module_forward_pre_hook(without_dropout)
    done = set()
    for case in CASES:
        plan = plan_of(case)
        while not (plan[-1].stage.data_parallel or plan[-1].name == "rebalance"):
            plan.pop()
        entries = runner.run(plan).entries  # with two ranks, all are cached
        for node in plan:
            parents = node.parent_entries(entries)
            if node.key(parents) not in done and entries[node.name].manifest.curves:
                done.add(node.key(parents))
                (scratch := folder / f"{rank}-{ranks}-{len(done)}" / VIEWS).mkdir(parents=True)
                steps.clear()
                job = BaseJob(
                    name=node.name,
                    parents=parents,
                    folder=scratch.parent,
                    checkpoint=scratch / "checkpoint",
                    report=runner.report,
                )
                runner.run_stage(node, job)
                gradients[f"{case} {node.name}"] = steps[0], steps[-1]
    torch.save(gradients, folder / f"{rank}-of-{ranks}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
