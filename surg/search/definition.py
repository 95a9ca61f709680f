"""What a sweep is: data, recipe and space. It is stored, so that a name keeps its meaning."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from surg.engine.dotted_keys import Values
from surg.redact import redacted
from surg.search.space import Space, canonical
from surg.search.trial import Trial
from surg.settings import Settings

if TYPE_CHECKING:  # `surg status` reads a definition, and must not wait for torch
    from surg.data.store.dataset import Dataset
    from surg.engine.stage import Plan
    from surg.pipeline.recipe import Recipe
    from surg.training.device import Precision

FORMAT_VERSION = 2


class Definition(Settings):
    format: int = FORMAT_VERSION
    dataset_name: str
    dataset_id: str
    dataset_digest: str
    pipeline: str
    values: Values  # every field of the recipe
    inputs: dict[str, str]  # location → digest, of what the recipe names: weights, prompts
    edits: dict[str, str] | None = None  # edited code → its digest; format 1 did not record it
    space: Space  # with `recipe` and `set` already folded into `values`
    reach: dict[str, list[str]] = {}  # noqa: RUF012 (searched key → the stages that depend on it)

    def trial_values(self, params: Mapping[str, Any]) -> Values:
        return self.values | dict(params)

    def shown_values(self, trial: Trial) -> Values:
        """The recipe that rebuilds a trial, fit to be shown."""
        values: Values = redacted(self.trial_values(trial.params))
        if values["precision"] == "auto" and trial.outcome.precision:
            values["precision"] = trial.outcome.precision
        return values

    def dataset(self) -> "Dataset":
        from surg.data.store.catalog import dataset_by_id

        return dataset_by_id(self.dataset_id)

    def recipe(self, params: Mapping[str, Any]) -> "Recipe":
        from surg.pipeline.loading import build_recipe

        return build_recipe(self.pipeline, self.trial_values(params))

    def plan(self, params: Mapping[str, Any], dataset: "Dataset", precision: str | None) -> "Plan":
        """As a worker runs it. `precision` is the sweep's, which the recipe's own beats."""
        recipe = self.recipe(params)
        resolved = recipe.resolve_precision(cast("Precision", precision or "float32"))
        return recipe.full_plan(dataset, resolved, diagnose=self.space.diagnose)

    def unseeded_stages(self) -> list[str]:
        """Those of the baseline that draw no random numbers of their own, such as a fusion."""
        dataset, baseline = self.dataset(), self.space.baseline
        first, second = (self.plan(baseline | {"seed": seed}, dataset, None) for seed in (0, 1))
        reseeded = {node.name: node.settings() for node in second}
        return [node.name for node in first if node.settings() == reseeded.get(node.name)]

    def identity(self, params: Mapping[str, Any]) -> str:
        """What differs from the recipe, so that a value is the same whether stated or implied."""
        return canonical({k: v for k, v in params.items() if self.values.get(k, ...) != v})

    def conflicts_with(self, earlier: "Definition") -> list[str]:
        """Changes that would mix trials which cannot be compared. Widening a range is none."""
        from surg.pipeline.loading import recipe_class

        if earlier.pipeline == self.pipeline:  # an earlier release may have stored more keys
            migrated = recipe_class(self.pipeline).migrate_values(earlier.values)
            earlier = earlier.model_copy(update={"values": migrated})
        found = []
        if self.dataset_digest != earlier.dataset_digest:
            found.append(
                f"data: was '{earlier.dataset_name}' ({earlier.dataset_digest[:12]}), "
                f"now '{self.dataset_name}' ({self.dataset_digest[:12]})"
            )
        before, after = earlier._comparable(), self._comparable()
        # A field that a later release added has no earlier value to differ from.
        for key in before if earlier.pipeline == self.pipeline else ["pipeline"]:
            if canonical(before[key]) != canonical(after.get(key)):
                found.append(f"{key}: was {before[key]}, now {after.get(key)}")
        for key in earlier.space.params | self.space.params:
            old, new = earlier.space.params.get(key), self.space.params.get(key)
            if old is None or new is None or not new.covers(old):
                was, now = (
                    p.model_dump(exclude_defaults=True) if p else "fixed" for p in (old, new)
                )
                found.append(f"{key}: was {was}, now {now}")
        return found

    def code_changed_since(self, earlier: "Definition", trials: Sequence[Trial]) -> list[str]:
        """Return the files with changes to code that the earlier definition's trials used."""
        from surg.engine.edits.sources import is_built_in
        from surg.pipeline.edits import changed_code
        from surg.pipeline.loading import recipe_class

        recorded = earlier.edits
        if recorded is None:  # take the plug-ins to be as they were, and surg to be unedited
            current = self.edits or {}
            recorded = {name: digest for name, digest in current.items() if not is_built_in(name)}
        if recorded == self.edits:
            return []
        dataset = self.dataset()
        plans = [earlier.plan(trial.params, dataset, None) for trial in trials]
        return changed_code(recipe_class(self.pipeline), plans, recorded)

    def _comparable(self) -> Values:
        objectives = self.space.objectives
        return {
            "pipeline": self.pipeline,
            "objective": ", ".join(f"{each.direction} {each.metric}" for each in objectives),
            "baseline": self.space.baseline,
            **self.values,
            **{f"content of {name}": digest[:12] for name, digest in self.inputs.items()},
        }
