"""Runs every kind of training stage for one update, and saves its gradients.

python -m tests.training.save_gradients FOLDER RANK RANK_COUNT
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
from tests.training.cases import CASES, disable_dropout, plan_for_case


def main(folder, rank, rank_count):
    torch.set_num_threads(1)
    if rank_count > 1:
        address = f"file://{folder}/rendezvous"
        dist.init_process_group("gloo", address, rank=rank, world_size=rank_count)
    recorded = []  # the current stage's flattened gradients, one per optimiser step

    def record(optimizer, *_):
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        recorded.append(torch.cat([w.grad.flatten() for w in weights if w.grad is not None]))

    register_optimizer_step_pre_hook(record)
    register_module_forward_pre_hook(disable_dropout)
    runner = Runner()
    gradients = {}
    seen_keys = set()
    for case in CASES:
        plan = plan_for_case(case)
        while not (plan[-1].stage.data_parallel or plan[-1].name == "rebalance"):
            plan.pop()
        entries = runner.run(plan).entries  # the one-rank run leaves these in the cache
        for node in plan:
            parents = node.parent_entries(entries)
            key = node.key(parents)
            if key in seen_keys or not entries[node.name].manifest.curves:
                continue
            seen_keys.add(key)
            scratch = folder / f"{rank}-{rank_count}-{len(seen_keys)}"
            (scratch / VIEWS).mkdir(parents=True)
            job = BaseJob(
                name=node.name,
                parents=parents,
                folder=scratch,
                checkpoint=scratch / "checkpoint",
                report=runner.report,
            )
            recorded.clear()
            runner.run_stage(node, job)
            # A stage can train two models, one after the other.
            gradients[f"{case} {node.name}"] = recorded[0], recorded[-1]
    torch.save(gradients, folder / f"{rank}-of-{rank_count}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
