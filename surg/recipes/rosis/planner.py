"""Turning the RoSIS settings and a dataset into a plan of stages."""

from typing import get_args

from tokenizers import Tokenizer

from surg.data.phantom import find_dataset
from surg.data.store.dataset import Dataset
from surg.digests import derive_seed
from surg.engine.stage import Plan
from surg.errors import UserError
from surg.pipeline.stage import Node
from surg.recipes.decode import Decode, decode_node
from surg.recipes.rosis.settings import FAMILY_DEFAULTS, RoSISSettings
from surg.recipes.rosis.stages import Combine, EvaluatePrompts, Predict, Train
from surg.rosis.cross_dataset import check_held_out, match_classes
from surg.rosis.encoders import find_swin_weights, find_text_encoder
from surg.rosis.model.combine import CombineRule
from surg.rosis.prompts import PromptKind, check_prompts_readable, read_prompt_set
from surg.rosis.sampling import PromptSampling
from surg.rosis.tokenizer import build_tokenizer
from surg.rosis.trainer import PromptSchedule
from surg.settings import ExternalInput, as_base_settings
from surg.training.device import Precision

# Prefixes of the stages and metrics of `evaluate.cross_data`.
CROSS = "cross"  # on all of its classes
CROSS_SHARED = "cross-shared"  # on those that the model was trained on


class RoSISPlanner:
    """Fills in the settings that are left null, checks the prompts, and builds the plan.

    Attributes:
        prompt_set: The wording for inference.
        class_names: The dataset's classes that are prompted.
        refine: Whether there is a second pass.
    """

    def __init__(self, settings: RoSISSettings, dataset: Dataset) -> None:
        self.settings = settings
        self.dataset = dataset
        self._defaults = FAMILY_DEFAULTS[settings.model.family]
        self.class_names = [dataset.classes[class_id] for class_id in self.class_ids(dataset)]

        cross_name = settings.evaluate.cross_data
        self._cross_dataset = find_dataset(cross_name) if cross_name else None
        self._class_lists = [dataset.classes]
        if self._cross_dataset is not None:
            self._class_lists.append(self._cross_dataset.classes)
        self._prompt_sections = [settings.prompts, settings.predict]
        self.prompt_set = read_prompt_set(self._prompt_sections, self._class_lists)

        combine = settings.combine
        self.trained_kinds = settings.train.kinds or self._defaults.kinds
        self.first_pass_kinds = combine.kinds or tuple(
            kind for kind in self.trained_kinds if kind != "location"
        )
        self._check_kinds()
        self.refine = _or_default(combine.refine, "location" in self.trained_kinds)
        self.rule = CombineRule(
            threshold=combine.threshold,
            # Without a second pass it has no effect, and must not change a stage's key.
            location_threshold=combine.location_threshold if self.refine else 0,
            mask_threshold=_or_default(combine.mask_threshold, self._defaults.mask_threshold),
        )

    def class_ids(self, dataset: Dataset) -> tuple[int, ...]:
        """Return the ids of a dataset's classes that are prompted."""
        first_id = 0 if self._defaults.prompts_background else 1
        return tuple(range(first_id, len(dataset.classes)))

    def plan(self, precision: Precision) -> Plan:
        data = decode_node(self.dataset, self.settings.data)
        train = self._train_stage(precision)
        tokenizer = build_tokenizer(train.text_encoder, train.vocabulary)
        for kind, texts in train.texts.items():
            check_prompts_readable(texts, self.class_names, kind, tokenizer, self._prompt_sections)

        plan = [data, Node("train", train, {"data": "data"})]
        if self._cross_dataset is not None:
            plan += self._cross_dataset_nodes(self._cross_dataset, tokenizer)
        elif self.settings.evaluate.cross_fold is not None:
            raise UserError("evaluate.cross_fold is set, but evaluate.cross_data is not.")
        self._check_has_split(self.dataset, self.settings.data.fold, "The dataset")
        return plan + self._inference_nodes("", self.dataset, self.class_names, tokenizer)

    def _check_kinds(self) -> None:
        if self.trained_kinds == ("location",):
            key = "train.kinds"
        elif "location" in self.first_pass_kinds:
            key = "combine.kinds"
        else:
            return
        raise UserError(
            f"{key}: the first pass needs names or descriptions. Location prompts are the second "
            "pass, which combine.refine turns on or off."
        )

    def _check_has_split(self, dataset: Dataset, fold: int | None, dataset_name: str) -> None:
        split = self.settings.evaluate.split
        if split not in dataset.splits(fold):
            raise UserError(f"{dataset_name} has no {split} frames. Change evaluate.split.")

    def _train_stage(self, precision: Precision) -> Train:
        model, train, size = self.settings.model, self.settings.train, self.settings.data.size
        network_config = model.network_config(size)
        negative_ratio = _or_default(train.negative_ratio, self._defaults.negative_ratio)
        if model.mix_prompts and (negative_ratio or "location" in self.trained_kinds):
            raise UserError("model.mix_prompts trains on neither negatives nor location prompts.")

        prompt_set = read_prompt_set([self.settings.prompts], self._class_lists)
        text_encoder = find_text_encoder(model, size)
        vocabulary: list[str] = []
        if text_encoder is None:
            for kind in get_args(PromptKind):  # inference may use kinds that were not trained on
                vocabulary += prompt_set.class_prompts(self.class_names, kind).flat()
        return Train(
            blueprint=network_config,
            swin=find_swin_weights(model),
            text_encoder=text_encoder,
            vocabulary=tuple(vocabulary),
            class_ids=self.class_ids(self.dataset),
            texts={
                kind: prompt_set.class_prompts(self.class_names, kind)
                for kind in self.trained_kinds
            },
            negative_ratio=negative_ratio,
            foreground_weight=_or_default(
                train.foreground_weight, self._defaults.foreground_weight
            ),
            sampling=as_base_settings(train, PromptSampling),
            schedule=as_base_settings(train, PromptSchedule),
            seed=derive_seed(self.settings.seed, "train"),
            precision=precision,
        )

    def _inference_nodes(
        self, prefix: str, dataset: Dataset, class_names: list[str], tokenizer: Tokenizer
    ) -> Plan:
        """Return a `predict` node for each kind of prompt, then `combine` and `evaluate`."""
        split = self.settings.evaluate.split
        data_parent = {"data": f"{prefix}data"}
        used_kinds = list(self.first_pass_kinds)
        if self.refine:
            used_kinds.append("location")

        plan = []
        # Unused kinds are predicted too, so that another combination of them runs no network.
        for kind in dict.fromkeys([*self.trained_kinds, *used_kinds]):
            texts = self.prompt_set.class_prompts(class_names, kind)
            check_prompts_readable(texts, class_names, kind, tokenizer, self._prompt_sections)
            predict = Predict(split=split, texts=texts)
            plan.append(Node(f"{prefix}predict-{kind}", predict, data_parent | {"model": "train"}))

        predict_parents: dict[str, str] = {kind: f"{prefix}predict-{kind}" for kind in used_kinds}
        combine = Combine(kinds=self.first_pass_kinds, rule=self.rule, size=self.settings.data.size)
        plan.append(Node(f"{prefix}combine", combine, predict_parents))

        evaluate = EvaluatePrompts(
            dataset=_external_input(dataset),
            split=split,
            kinds=self.first_pass_kinds,
            class_ids=self.class_ids(dataset),
            scored_ids=self.class_ids(dataset),
            threshold=self.rule.mask_threshold,
            rules=self.settings.evaluate.rules,
        )
        evaluate_parents = data_parent | predict_parents | {"combine": f"{prefix}combine"}
        plan.append(Node(f"{prefix}evaluate", evaluate, evaluate_parents))
        return plan

    def _cross_dataset_nodes(self, other: Dataset, tokenizer: Tokenizer) -> Plan:
        """Return the nodes that score the model on `evaluate.cross_data`."""
        name = str(self.settings.evaluate.cross_data)
        fold = self.settings.evaluate.cross_fold
        check_held_out(self.dataset, self.settings.data.fold, name, other, fold)
        matched = match_classes(
            self.prompt_set, self.class_names, name, other.classes, self.class_ids(other)
        )
        self._check_has_split(other, fold, f"'{name}'")

        decode = Decode(dataset=_external_input(other), size=self.settings.data.size, fold=fold)
        inference = self._inference_nodes(f"{CROSS}-", other, matched.names, tokenizer)
        evaluate = inference[-1]
        evaluate_shared = evaluate.stage.model_copy(update={"scored_ids": matched.shared_ids})
        return [
            Node(f"{CROSS}-data", decode),
            *inference,
            Node(f"{CROSS_SHARED}-evaluate", evaluate_shared, evaluate.parents),
        ]


def _or_default[T](value: T | None, default: T) -> T:
    return default if value is None else value


def _external_input(dataset: Dataset) -> ExternalInput:
    return ExternalInput(digest=dataset.digest, location=dataset.id)
