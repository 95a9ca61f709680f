"""A text-prompted model, ready for frames of any size."""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from .combine import QUADRANTS, Rule, class_maps, decide, label_map, mixed_maps
from .network import Parts, PromptOutput
from .prompter import NETWORK_FILE, TOKENIZER_FILE, Prompter

Pixels = NDArray[np.uint8]

FREE_TEXT_THRESHOLD = 0.5  # for networks whose classes compete with a background prompt instead


class PromptResult(NamedTuple):
    present: bool
    existence: float | None  # a probability; None if the network has no existence head
    mask: NDArray[np.bool_]  # at the frame's size; empty unless present


class Segmenter:
    def __init__(self, folder: Path, device: torch.device) -> None:
        facts = json.loads((folder / "model.json").read_text("utf-8"))
        self.classes: list[str] = facts["classes"]
        self.class_ids: list[int] = facts["class_ids"]
        self.rule = Rule(**facts["rule"])
        self.prompter = Prompter.load(folder / NETWORK_FILE, folder / TOKENIZER_FILE, device)
        self.size, self.device = self.prompter.size, device
        self._first, self._locations = (
            self.prompter.read([text for texts in facts[key] for text in texts])
            if facts[key]
            else {}
            for key in ("first_prompts", "location_prompts")
        )

    def _look(self, image: Pixels) -> Parts:
        resized = Image.fromarray(image).resize(self.size[::-1], Image.Resampling.BILINEAR)
        return self.prompter.look(torch.from_numpy(np.array(resized))[None])

    def _locate(self, seen: Parts, classes: Tensor, quadrants: Tensor) -> PromptOutput:
        prompts = classes * len(QUADRANTS) + quadrants
        return self.prompter.ask(seen, self._locations, torch.zeros_like(prompts), prompts)

    def assess(self, images: Sequence[Pixels] | Pixels) -> Iterator[tuple[Tensor, Tensor]]:
        """For each frame, its class maps at the network's size, and which classes were found."""
        for image in images:
            seen = self._look(image)
            answers = self.prompter.ask_all(seen, self._first)
            first = answers.each(lambda part: part[0].unflatten(0, (len(self.class_ids), -1)))
            locate = partial(self._locate, seen) if self._locations else None
            decision = decide(first, locate, self.rule, self.size)
            yield class_maps(first, decision, self.size), decision.found

    def segment(self, images: Sequence[Pixels]) -> list[Pixels]:
        """RGB frames → maps of class ids, each of its frame's size. Every class is prompted."""
        return [
            label_map(maps, self.class_ids, self.rule.mask_threshold, image.shape[:2])
            for image, (maps, _) in zip(images, self.assess(images), strict=True)
        ]

    def find(self, images: Sequence[Pixels], prompt: str) -> list[PromptResult]:
        """Answer free text, in one pass. Raises ValueError for a prompt that cannot be read."""
        text = self.prompter.read([prompt])
        can_refuse = self.prompter.network.blueprint.existence != "none"
        threshold = FREE_TEXT_THRESHOLD if 0 in self.class_ids else self.rule.mask_threshold
        findings = []
        for image in images:
            answer = self.prompter.ask_all(self._look(image), text)
            existence = float(answer.existence.sigmoid())
            accepted = existence >= self.rule.threshold
            maps = mixed_maps(answer, self.size) * accepted
            mask = label_map(maps, [1], threshold, image.shape[:2]).astype(bool)
            present = accepted if can_refuse else bool(mask.any())
            findings.append(PromptResult(present, existence if can_refuse else None, mask))
        return findings
