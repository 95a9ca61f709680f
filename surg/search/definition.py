"""A sweep's definition: its data, recipe and space. It is stored with the trials."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from surg.engine.dotted_keys import Values
from surg.engine.user_code.importer import UserFile
from surg.redact import redacted
from surg.search.cross_validation import fold_values
from surg.search.space import Parameter, Space, canonical_json
from surg.search.trial import Trial
from surg.settings import Settings

if TYPE_CHECKING:  # `surg status` reads a definition, and must not wait for torch
    from surg.data.store.dataset import Dataset
    from surg.engine.stage import Plan
    from surg.pipeline.recipe import Recipe
    from surg.training.device import Precision

FORMAT_VERSION = 4


class Definition(Settings):
    """Everything that a sweep's trials have in common. `define_sweep` builds one."""

    format: int = FORMAT_VERSION
    dataset_name: str
    dataset_id: str
    dataset_digest: str
    pipeline: str
    values: Values  # every field of the recipe
    inputs: dict[str, str]  # location → digest, of the weights and prompts that the recipe names
    edits: dict[str, str] | None = None  # edited code → its digest; format 1 did not record it
    # The text of each `file.py` that the values name. Trials and promotion read it from here.
    user_files: dict[str, UserFile] = {}  # noqa: RUF012
    space: Space  # with `recipe` and `set` already folded into `values`
    reach: dict[str, list[str]] = {}  # noqa: RUF012 (searched key → the stages that it affects)

    def all_values(self) -> Values:
        """Return `values` as this release spells them. Settings added since have their defaults."""
        from surg.pipeline.loading import default_values, recipe_class

        config = recipe_class(self.pipeline)
        return default_values(config) | config.migrate_values(self.values)

    def trial_values(self, params: Mapping[str, Any]) -> Values:
        """Return every recipe value of the trial with these params."""
        return self.values | dict(params)

    def shown_values(self, trial: Trial) -> Values:
        """Return a trial's recipe values for display: no credentials, and its actual precision."""
        values: Values = redacted(self.trial_values(trial.params))
        if values["precision"] == "auto" and trial.outcome.precision:
            values["precision"] = trial.outcome.precision
        return values

    def dataset(self) -> "Dataset":
        from surg.data.store.catalog import dataset_by_id

        return dataset_by_id(self.dataset_id)

    def recipe(self, params: Mapping[str, Any]) -> "Recipe":
        """Build the recipe of the trial with these params."""
        from surg.pipeline.loading import build_recipe

        return build_recipe(self.pipeline, self.trial_values(params), self.user_files)

    def plan(self, params: Mapping[str, Any], dataset: "Dataset", precision: str | None) -> "Plan":
        """Return the plan that a worker would run for these params.

        `precision` is the sweep's. It applies unless the recipe states its own.
        """
        recipe = self.recipe(params)
        resolved = recipe.resolve_precision(cast("Precision", precision or "float32"))
        return recipe.full_plan(dataset, resolved, diagnose=self.space.diagnose)

    def fold_params(self, params: Mapping[str, Any]) -> list[Values]:
        """Return the params of each of a trial's folds. Without folds, it is the only one."""
        values = self.trial_values(params)
        count = self.space.folds or 0
        folds = [dict(params) | fold_values(values, index, count) for index in range(count)]
        return folds or [dict(params)]

    def unseeded_stages(self) -> list[str]:
        """Return the baseline's stages that draw no random numbers, such as a fusion."""
        dataset = self.dataset()
        baseline = self.fold_params(self.space.baseline)[0]
        plan = self.plan(baseline | {"seed": 0}, dataset, None)
        reseeded_plan = self.plan(baseline | {"seed": 1}, dataset, None)
        reseeded = {node.name: node.settings() for node in reseeded_plan}
        return [node.name for node in plan if node.settings() == reseeded.get(node.name)]

    def configuration_id(self, params: Mapping[str, Any]) -> str:
        """Return a string that is equal for params that give the same recipe values."""
        changed = {
            key: value
            for key, value in params.items()
            if key not in self.values or self.values[key] != value
        }
        return canonical_json(changed)

    def conflicts_with(self, earlier: "Definition") -> list[str]:
        """Describe each change that makes new trials incomparable with earlier ones.

        A wider range is not such a change.
        """
        if earlier.pipeline == self.pipeline:
            earlier = earlier.model_copy(update={"values": earlier.all_values()})
        conflicts = []
        if self.dataset_digest != earlier.dataset_digest:
            conflicts.append(
                f"data: was '{earlier.dataset_name}' ({earlier.dataset_digest[:12]}), "
                f"now '{self.dataset_name}' ({self.dataset_digest[:12]})"
            )
        before, after = earlier._fixed_values(), self._fixed_values()
        keys = list(before | self.values) if earlier.pipeline == self.pipeline else ["pipeline"]
        for key in keys:
            if canonical_json(before.get(key)) != canonical_json(after.get(key)):
                conflicts.append(f"{key}: was {before.get(key)}, now {after.get(key)}")
        for key in earlier.space.params | self.space.params:
            old, new = earlier.space.params.get(key), self.space.params.get(key)
            if old is None or new is None or not new.covers(old):
                conflicts.append(f"{key}: was {_describe(old)}, now {_describe(new)}")
        return conflicts

    def code_changed_since(self, earlier: "Definition", trials: Sequence[Trial]) -> list[str]:
        """Return the files with changes to code that the earlier definition's trials used."""
        from surg.engine.edits.sources import is_built_in
        from surg.pipeline.edits import changed_code, changed_user_code
        from surg.pipeline.loading import recipe_class

        values = [earlier.trial_values(trial.params) for trial in trials]
        if files := changed_user_code(values, earlier.user_files, self.user_files):
            return files
        recorded = earlier.edits
        if recorded is None:  # assume that surg was unedited, and the plug-ins were as they are now
            current = self.edits or {}
            recorded = {name: digest for name, digest in current.items() if not is_built_in(name)}
        if recorded == self.edits:
            return []
        dataset = self.dataset()
        plans = [earlier.plan(trial.params, dataset, None) for trial in trials]
        return changed_code(recipe_class(self.pipeline), plans, recorded)

    def _fixed_values(self) -> Values:
        """Return everything that must stay the same when a sweep continues, by its shown name."""
        objectives = self.space.objectives
        return {
            "pipeline": self.pipeline,
            "objective": ", ".join(f"{each.direction} {each.metric}" for each in objectives),
            "baseline": self.space.baseline,
            "folds": self.space.folds,
            **self.values,
            **{f"content of {name}": digest[:12] for name, digest in self.inputs.items()},
        }


def _describe(parameter: Parameter | None) -> str:
    return str(parameter.model_dump(exclude_defaults=True)) if parameter else "fixed"
