"""The plan of stages from memory to fusion, after the last step or after each."""

from dataclasses import dataclass, replace
from typing import Literal

from surg.continual.protocol import Step
from surg.digests import derive_seed
from surg.engine.stage import Plan
from surg.errors import UserError
from surg.pipeline.stage import Node
from surg.rebalance.blend import BlendSettings
from surg.rebalance.dwf import FuseSettings
from surg.rebalance.memory import CutoutSettings
from surg.rebalance.trainer import RebalanceSchedule
from surg.recipes.surgcss.evaluate import Fuse
from surg.recipes.surgcss.memory import LABELLER_ROLE, Memory, Replay, ReplaySettings
from surg.recipes.surgcss.parents import HEAD_ROLE_SUFFIX
from surg.recipes.surgcss.rebalance import Blend, Rebalance
from surg.settings import as_base_settings
from surg.training.device import Precision


class RebalanceSettings(RebalanceSchedule):
    enabled: bool = True
    """Off, the incremental model is scored as it is."""
    after: Literal["last", "each"] = "last"
    """Rebalance once; or after each increment, so that the next starts from the fused head."""


@dataclass(frozen=True, kw_only=True)
class Rebalancing:
    steps: list[Step]
    memory: CutoutSettings
    replay: ReplaySettings
    blend: BlendSettings
    rebalance: RebalanceSettings
    fuse: FuseSettings
    seed: int
    precision: Precision

    def plan(self, learning: Plan, inpainting: Plan) -> Plan:
        """These stages and those of rebalancing, ending with `fuse`."""
        learning, plan = list(learning), []
        for number in range(len(learning) - 1):
            plan.append(learning[number])
            if self.rebalance.after == "each" and number:
                plan += inpainting if number == 1 else []
                plan += self._round(self.steps[: number + 1], learning[: number + 1], f"-{number}")
                following = learning[number + 1]
                parents = following.parents | {"model" + HEAD_ROLE_SUFFIX: plan[-1].name}
                learning[number + 1] = replace(following, parents=parents)
        plan += [learning[-1], *(node for node in inpainting if node not in plan)]
        memory, *repair = self._round(self.steps, learning, "")
        # Memory needs no model, and refuses a class without frames or cut-outs, so it goes first.
        return [memory, *plan, *repair]

    def _round(self, steps: list[Step], learning: Plan, suffix: str) -> Plan:
        """The stages that repair the last model of `learning`. `suffix` ends their names."""
        channels, replays = steps[-1].channels, self.replay.enabled
        memory = Memory(steps=steps, settings=self.memory, seed=derive_seed(self.seed, "memory"))
        settings = self.blend.effective(paste=not replays)
        probes = settings.mode == "class_aware"
        blend = Blend(
            settings=settings,
            paste=not replays,
            channels=channels,
            seed=derive_seed(self.seed, "blend"),
            precision=self.precision if probes else None,
        )
        schedule = as_base_settings(self.rebalance, RebalanceSchedule).effective(
            pairs=settings.number > 0
        )
        if not (schedule.alpha or schedule.beta or schedule.dice):
            raise UserError(
                "Rebalancing has no loss. Raise rebalance.beta or rebalance.dice; rebalance.alpha "
                "counts only with pairs of pastes, which replay and blend.number=0 do not have."
            )
        rebalance = Rebalance(
            schedule=schedule,
            channels=channels,
            base_count=len(steps[0].new),
            seed=derive_seed(self.seed, "rebalance"),
            precision=self.precision,
        )
        data, model = {"data": "data"}, {"model": learning[-1].name}
        materials = {"memory": f"memory{suffix}", "backgrounds": "inpaint"}
        plan = [Node(f"memory{suffix}", memory, data)]
        if replays:
            parents = data | materials | self._labellers(len(steps), learning)
            plan.append(Node(f"replay{suffix}", Replay(steps=steps, seed=memory.seed), parents))
            materials = materials | {"backgrounds": plan[-1].name}
        blended, head = {"blend": f"blend{suffix}"}, {"head": f"rebalance{suffix}"}
        return [
            *plan,
            Node(f"blend{suffix}", blend, materials | (model if probes else {})),
            Node(f"rebalance{suffix}", rebalance, data | materials | model | blended),
            Node(f"fuse{suffix}", Fuse(settings=self.fuse.effective()), model | head),
        ]

    def _labellers(self, step_count: int, learning: Plan) -> dict[str, str]:
        if self.replay.pseudo_labels == "final":
            return {f"{LABELLER_ROLE}{number}": learning[-1].name for number in range(step_count)}
        if self.replay.pseudo_labels == "none":
            return {}
        # A step's teacher is the model that it starts from.
        return {
            role.replace("model", f"{LABELLER_ROLE}{number}"): name
            for number, node in enumerate(learning)
            for role, name in node.parents.items()
            if role.startswith("model")
        }
