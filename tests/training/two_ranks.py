"""Runs every kind of training stage for one update, and saves the gradients that it steps with.

python -m tests.training.two_ranks FOLDER RANK RANKS
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from surg.continual.methods import method_names
from surg.data.store import open_dataset
from surg.pipeline.config import build_recipe, recipe_values, resolve_recipe
from surg.pipeline.entry import VIEWS
from surg.pipeline.runner import Runner
from tests.support import TINY

CASES = {
    **{
        method: ("surgcss", {"incremental.method": method, "incremental.freeze_norm": False})
        for method in method_names()
    },
    "rebalance": ("surgcss", {"rebalance.freeze_norm": False}),
    **{
        source: ("surgcss", {"inpaint.source": source, f"inpaint.{source}.steps": 1})
        for source in ("ldm", "ddpm")
    },
    **{family: ("rosis", {"model.family": family}) for family in ("rosis", "lavt", "tpsis")},
}


def plan_of(case):
    pipeline, values = CASES[case]
    start = (
        TINY | {"rebalance.enabled": case not in method_names()} if pipeline == "surgcss" else {}
    )
    _, written = resolve_recipe(
        pipeline, preset="demo", default_preset="", overrides=start | values
    )
    for key in recipe_values(build_recipe(pipeline, written)):
        if key.endswith("max_updates"):
            written[key] = 1
    plan = build_recipe(pipeline, written).plan(open_dataset("tiny"), "float32")
    last = max(at for at, n in enumerate(plan) if n.stage.data_parallel or n.name == "rebalance")
    return plan[: last + 1]


def without_dropout(module, inputs):
    """Each rank draws its own, so it would differ from a single worker's."""
    for name in ("p", "dropout", "drop_prob"):
        if isinstance(getattr(module, name, None), float):
            setattr(module, name, 0.0)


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
        entries = runner.run(plan := plan_of(case)).entries  # with two ranks, all are cached
        for node in plan:
            parents = {role: entries[name] for role, name in node.parents.items()}
            if node.key(parents) not in done and entries[node.name].manifest.curves:
                done.add(node.key(parents))
                (scratch := folder / f"{rank}-{ranks}-{len(done)}" / VIEWS).mkdir(parents=True)
                steps.clear()
                job = runner.job(node, parents, scratch.parent, scratch / "checkpoint", None)
                runner.run_stage(node, job)
                gradients[f"{case} {node.name}"] = steps[0], steps[-1]
    torch.save(gradients, folder / f"{rank}-of-{ranks}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
