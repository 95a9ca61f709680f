"""What a sweep is: data, recipe and space. It is stored, so that a name keeps its meaning."""

from collections.abc import Mapping
from typing import Any

from surg.pipeline.keys import Values
from surg.search.space import Space, canonical
from surg.settings import Settings

FORMAT_VERSION = 1


class Definition(Settings):
    format: int = FORMAT_VERSION
    dataset_name: str
    dataset_id: str
    dataset_digest: str
    pipeline: str
    values: Values  # every field of the recipe
    inputs: dict[str, str]  # location → digest, of what the recipe names: weights, prompts
    space: Space  # with `recipe` and `set` already folded into `values`
    reach: dict[str, list[str]] = {}  # noqa: RUF012 (searched key → the stages that depend on it)

    def trial_values(self, params: Mapping[str, Any]) -> Values:
        return self.values | dict(params)

    def identity(self, params: Mapping[str, Any]) -> str:
        """What differs from the recipe, so that a value is the same whether stated or implied."""
        return canonical({k: v for k, v in params.items() if self.values.get(k, ...) != v})

    def conflicts_with(self, earlier: "Definition") -> list[str]:
        """Changes that would mix trials which cannot be compared. Widening a range is none."""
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

    def _comparable(self) -> Values:
        objectives = self.space.objectives
        return {
            "pipeline": self.pipeline,
            "objective": ", ".join(f"{each.direction} {each.metric}" for each in objectives),
            "baseline": self.space.baseline,
            **self.values,
            **{f"content of {name}": digest[:12] for name, digest in self.inputs.items()},
        }
