"""From a RoSIS recipe and a dataset to the plan of stages, with every prompt checked."""

from collections.abc import Sequence
from typing import get_args

from surg.data.checks.leaks import leaked_frames
from surg.data.findings import counted, examples
from surg.data.names import word_key
from surg.data.phantom import find_dataset
from surg.data.store.dataset import Dataset
from surg.digests import derive_seed
from surg.engine.stage import Plan
from surg.errors import UserError
from surg.pipeline.stage import Node
from surg.recipes.decode import Decode, decode_node
from surg.recipes.rosis.predict import Combine, EvaluatePrompts, Predict
from surg.recipes.rosis.prompt_files import read_wording
from surg.recipes.rosis.settings import FAMILY_DEFAULTS, Sections
from surg.recipes.rosis.train import Train
from surg.rosis.encoders import swin_source, text_encoder_source
from surg.rosis.model.combine import Rule
from surg.rosis.model.text import PromptError, token_ids
from surg.rosis.pairs import Sampling
from surg.rosis.prompts import Kind, Texts
from surg.rosis.trainer import PromptSchedule
from surg.rosis.vocabulary import make_tokenizer
from surg.settings import ExternalInput, as_base_settings
from surg.training.device import Precision

# What starts the names of another dataset's scores: on all of its classes, and on those trained on.
CROSS, CROSS_SHARED = "cross", "cross-shared"


def _unless_null[T](value: T | None, otherwise: T) -> T:
    return otherwise if value is None else value


def _source(dataset: Dataset) -> ExternalInput:
    return ExternalInput(digest=dataset.digest, location=dataset.id)


class Planner:
    def __init__(self, recipe: Sections, dataset: Dataset) -> None:
        self.recipe, self.dataset = recipe, dataset
        self.habits, combine = FAMILY_DEFAULTS[recipe.model.family], recipe.combine
        cross_name = recipe.evaluate.cross_data
        self.cross = find_dataset(cross_name) if cross_name else None
        self._classes = [each.classes for each in (dataset, self.cross) if each is not None]
        self.wording = read_wording([recipe.prompts, recipe.predict], self._classes)

        self.trained = recipe.train.kinds or self.habits.kinds
        self.first_kinds = combine.kinds or tuple(k for k in self.trained if k != "location")
        self.refines = _unless_null(combine.refine, "location" in self.trained)
        if (untrainable := self.trained == ("location",)) or "location" in self.first_kinds:
            raise UserError(
                f"{'train' if untrainable else 'combine'}.kinds: the first pass needs names or "
                "descriptions. Location prompts are the second pass, which combine.refine switches."
            )
        self.rule = Rule(
            threshold=combine.threshold,
            location_threshold=combine.location_threshold if self.refines else 0,
            mask_threshold=_unless_null(
                combine.mask_threshold, 0.0 if self.habits.prompts_background else 0.5
            ),
        )

    def class_ids(self, dataset: Dataset) -> tuple[int, ...]:
        return tuple(range(not self.habits.prompts_background, len(dataset.classes)))

    def names(self) -> list[str]:
        return [self.dataset.classes[class_id] for class_id in self.class_ids(self.dataset)]

    def plan(self, precision: Precision) -> Plan:
        data = decode_node(self.dataset, self.recipe.data)
        train = self._train(precision)
        self._tokenizer = make_tokenizer(train.text_encoder, train.vocabulary)
        for kind, texts in train.texts.items():
            self._checked(texts, self.names(), kind)
        plan = [data, Node("train", train, {"data": "data"})]
        if self.cross is not None:
            plan += self._cross(self.cross)
        elif self.recipe.evaluate.cross_fold is not None:
            raise UserError("evaluate.cross_fold is set, but evaluate.cross_data is not.")
        return plan + self._inference("", self.dataset, self.recipe.data.fold, self.names())

    def _train(self, precision: Precision) -> Train:
        recipe, settings = self.recipe, self.recipe.train
        blueprint = recipe.model.blueprint(recipe.data.size)
        negative_ratio = _unless_null(settings.negative_ratio, self.habits.negative_ratio)
        if recipe.model.mix_prompts and (negative_ratio or "location" in self.trained):
            raise UserError("model.mix_prompts trains on neither negatives nor location prompts.")
        wording = read_wording([recipe.prompts], self._classes)
        encoder = text_encoder_source(recipe.model, recipe.data.size)
        # Of every kind, since inference may ask kinds that were not trained on.
        every_text = (
            t for kind in get_args(Kind) for t in wording.texts(self.names(), kind).flat()
        )
        return Train(
            blueprint=blueprint,
            swin=swin_source(recipe.model),
            text_encoder=encoder,
            vocabulary=() if encoder else tuple(every_text),
            class_ids=self.class_ids(self.dataset),
            texts={kind: wording.texts(self.names(), kind) for kind in self.trained},
            negative_ratio=negative_ratio,
            foreground_weight=_unless_null(
                settings.foreground_weight, self.habits.foreground_weight
            ),
            sampling=as_base_settings(settings, Sampling),
            schedule=as_base_settings(settings, PromptSchedule),
            seed=derive_seed(recipe.seed, "train"),
            precision=precision,
        )

    def _checked(self, texts: Texts, names: Sequence[str], kind: Kind) -> Texts:
        files = [layer.file for layer in (self.recipe.prompts, self.recipe.predict) if layer.file]
        where = " or ".join(files) or "a prompt file; `surg prompts` prints one"
        for name, row in zip(names, texts.rows, strict=True):
            try:
                for text in row:
                    token_ids(self._tokenizer, text)
            except PromptError as error:
                raise UserError(f"The {kind} of '{name}' (set it in {where}): {error}") from error
        return texts

    def _inference(self, prefix: str, dataset: Dataset, fold: int | None, names: list[str]) -> Plan:
        settings, data = self.recipe.evaluate, {"data": f"{prefix}data"}
        if settings.split not in dataset.splits(fold):
            whose = f"'{settings.cross_data}'" if prefix else "The dataset"
            raise UserError(f"{whose} has no {settings.split} frames. Change evaluate.split.")
        used: tuple[Kind, ...] = (
            (*self.first_kinds, "location") if self.refines else self.first_kinds
        )
        # All that the model was trained on is asked, so that no later combination needs it again.
        plan = [
            Node(
                f"{prefix}predict-{kind}",
                Predict(
                    split=settings.split,
                    texts=self._checked(self.wording.texts(names, kind), names, kind),
                ),
                data | {"model": "train"},
            )
            for kind in dict.fromkeys((*self.trained, *used))
        ]
        answers: dict[str, str] = {kind: f"{prefix}predict-{kind}" for kind in used}
        combine = Combine(kinds=self.first_kinds, rule=self.rule, size=self.recipe.data.size)
        evaluate = EvaluatePrompts(
            dataset=_source(dataset),
            split=settings.split,
            kinds=self.first_kinds,
            class_ids=self.class_ids(dataset),
            scored_ids=self.class_ids(dataset),
            threshold=self.rule.mask_threshold,
            rules=settings.rules,
        )
        return [
            *plan,
            Node(f"{prefix}combine", combine, answers),
            Node(f"{prefix}evaluate", evaluate, data | answers | {"combine": f"{prefix}combine"}),
        ]

    def _cross(self, other: Dataset) -> Plan:
        """A class that both datasets call alike is asked in the words that it was trained on."""
        fold, ids = self.recipe.evaluate.cross_fold, self.class_ids(other)
        self._check_held_out(other, fold)
        trained = {word_key(self.wording.called(name)): name for name in self.names()}
        matches = [trained.get(word_key(self.wording.called(other.classes[at]))) for at in ids]
        shared = tuple(at for at, match in zip(ids, matches, strict=True) if match)
        if not any(shared):
            raise UserError(
                f"evaluate.cross_data: '{self.recipe.evaluate.cross_data}' shares no class name "
                "with the training data. Give matching classes one name in a prompt file."
            )
        names = [match or other.classes[at] for at, match in zip(ids, matches, strict=True)]
        self.wording.texts([other.classes[at] for at in ids], "name")  # refuses two called alike
        decode = Decode(dataset=_source(other), size=self.recipe.data.size, fold=fold)
        *plan, evaluate = self._inference(f"{CROSS}-", other, fold, names)
        on_shared = evaluate.stage.model_copy(update={"scored_ids": shared})
        return [
            Node(f"{CROSS}-data", decode),
            *plan,
            evaluate,
            Node(f"{CROSS_SHARED}-evaluate", on_shared, evaluate.parents),
        ]

    def _check_held_out(self, other: Dataset, fold: int | None) -> None:
        """Its test frames too, since `surg reproduce` scores them with the same plan."""
        name = self.recipe.evaluate.cross_data
        if fold is not None and fold >= other.fold_count:
            raise UserError(
                f"evaluate.cross_fold is {fold}, but '{name}' has "
                f"{counted(other.fold_count, 'fold')}. They are numbered from 0."
            )
        if leaked := leaked_frames(self.dataset, self.recipe.data.fold, other, fold):
            raise UserError(
                f"evaluate.cross_data: the model would train on {counted(len(leaked), 'frame')} "
                f"that '{name}' holds out ({examples(leaked)}). Choose a dataset of other videos."
            )
