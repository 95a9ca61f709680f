"""Plans the stages from `memory` to `fuse`, which run after the last step or after each."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

from surg.continual.protocol import Step
from surg.digests import derive_seed
from surg.engine.stage import Plan
from surg.errors import UserError
from surg.pipeline.stage import Node, Stage
from surg.rebalance.blend import BlendSettings
from surg.rebalance.dwf import FuseSettings
from surg.rebalance.trainer import RebalanceSchedule
from surg.recipes.parents import HEAD_ROLE_SUFFIX
from surg.recipes.surgcss.fuse import Fuse
from surg.recipes.surgcss.memory import LABELLER_ROLE, Replay, ReplaySettings
from surg.recipes.surgcss.rebalance import Blend, Rebalance
from surg.settings import as_base_settings
from surg.training.device import Precision


class RebalanceSettings(RebalanceSchedule):
    enabled: bool = True
    """If false, the incremental model is scored as it is."""
    after: Literal["last", "each"] = "last"
    """Rebalance once, or after each incremental step. The next step then starts from the fused
    head."""


@dataclass(frozen=True, kw_only=True)
class RebalancePlanner:
    """Adds rounds of rebalancing to a plan. A round is memory, blend, rebalance and fuse."""

    steps: list[Step]
    # The steps so far, and a seed → the stage that gives their cut-outs.
    memory_stage: Callable[[list[Step], int], Stage]
    replay: ReplaySettings = field(default_factory=ReplaySettings)
    blend: BlendSettings
    rebalance: RebalanceSettings
    fuse: FuseSettings
    seed: int
    precision: Precision

    def plan(self, step_nodes: Plan, inpaint_nodes: Plan) -> Plan:
        """Return the given nodes and those of rebalancing, in running order. `fuse` is last."""
        step_nodes = list(step_nodes)
        plan: Plan = []
        for number in range(len(step_nodes) - 1):
            plan.append(step_nodes[number])
            if number == 0 or self.rebalance.after != "each":
                continue
            if number == 1:
                plan += inpaint_nodes
            plan += self._round(self.steps[: number + 1], step_nodes[: number + 1], f"-{number}")
            next_step = step_nodes[number + 1]
            fused_head = {"model" + HEAD_ROLE_SUFFIX: plan[-1].name}
            step_nodes[number + 1] = replace(next_step, parents=next_step.parents | fused_head)

        plan.append(step_nodes[-1])
        plan += [node for node in inpaint_nodes if node not in plan]
        memory, *rest_of_round = self._round(self.steps, step_nodes, "")
        # Memory goes first, so that a class without cut-outs is refused before any training.
        return [memory, *plan, *rest_of_round]

    def _round(self, steps: list[Step], step_nodes: Plan, suffix: str) -> Plan:
        """Return the nodes that rebalance the last step's model. Their names end in `suffix`."""
        data = {"data": "data"}
        model = {"model": step_nodes[-1].name}
        memory_seed = derive_seed(self.seed, "memory")
        nodes = [Node(f"memory{suffix}", self.memory_stage(steps, memory_seed), data)]
        sources = {"memory": f"memory{suffix}", "backgrounds": "inpaint"}

        if self.replay.enabled:
            replay_parents = data | sources | self._labeller_parents(len(steps), step_nodes)
            replay = Replay(steps=steps, seed=memory_seed)
            nodes.append(Node(f"replay{suffix}", replay, replay_parents))
            sources = sources | {"backgrounds": f"replay{suffix}"}

        blend = self._blend_stage(steps)
        blend_parents = sources | model if blend.settings.mode == "class_aware" else sources
        nodes.append(Node(f"blend{suffix}", blend, blend_parents))

        rebalance = self._rebalance_stage(steps, has_pairs=blend.settings.number > 0)
        rebalance_parents = data | sources | model | {"blend": f"blend{suffix}"}
        nodes.append(Node(f"rebalance{suffix}", rebalance, rebalance_parents))

        fuse = Fuse(settings=self.fuse.effective())
        nodes.append(Node(f"fuse{suffix}", fuse, model | {"head": f"rebalance{suffix}"}))
        return nodes

    def _blend_stage(self, steps: list[Step]) -> Blend:
        paste = not self.replay.enabled
        settings = self.blend.effective(paste=paste)
        return Blend(
            settings=settings,
            paste=paste,
            channels=steps[-1].channels,
            seed=derive_seed(self.seed, "blend"),
            precision=self.precision if settings.mode == "class_aware" else None,
        )

    def _rebalance_stage(self, steps: list[Step], *, has_pairs: bool) -> Rebalance:
        schedule = as_base_settings(self.rebalance, RebalanceSchedule).effective(pairs=has_pairs)
        if not (schedule.alpha or schedule.beta or schedule.dice):
            raise UserError(
                "Rebalancing has no loss. Raise rebalance.beta or rebalance.dice. rebalance.alpha "
                "needs pairs of pasted cut-outs, which replay and blend.number=0 do not have."
            )
        return Rebalance(
            schedule=schedule,
            channels=steps[-1].channels,
            base_count=len(steps[0].new),
            seed=derive_seed(self.seed, "rebalance"),
            precision=self.precision,
        )

    def _labeller_parents(self, step_count: int, step_nodes: Plan) -> dict[str, str]:
        """Return the nodes whose models pseudo-label replay frames, by their role in `Replay`."""
        if self.replay.pseudo_labels == "none":
            return {}
        if self.replay.pseudo_labels == "final":
            return {f"{LABELLER_ROLE}{number}": step_nodes[-1].name for number in range(step_count)}
        # A step's teacher is the model that it starts from: its parents `model` and `model-head`.
        return {
            role.replace("model", f"{LABELLER_ROLE}{number}"): name
            for number, node in enumerate(step_nodes)
            for role, name in node.parents.items()
            if role.startswith("model")
        }
