"""Asking a trained network many prompts at little cost, and saving and loading it."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from torch import Tensor

from .blueprint import ClipConfig, FusedConfig, NetworkConfig
from .layers import with_fast_linear_layers
from .network import Network, Parts, PromptOutput, select
from .text import tokenise

NETWORK_FILE = "network.safetensors"
TOKENIZER_FILE = "tokenizer.json"

# Larger batches fall out of a CPU's cache, and smaller ones leave a GPU idle.
PIXELS_PER_BATCH = {"cpu": 8 * 128 * 224, "cuda": 48 * 480 * 480}


@contextmanager
def _exactly() -> Iterator[None]:
    """True float32, so that a GPU's answers agree with a CPU's."""
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def build_network(blueprint: NetworkConfig) -> Network:
    # timm and transformers take seconds to import, and combining saved answers needs neither.
    if isinstance(blueprint, ClipConfig):
        from .tpsis import ClipNetwork

        return with_fast_linear_layers(ClipNetwork(blueprint))
    from .fused import FusedNetwork

    return with_fast_linear_layers(FusedNetwork(blueprint))


class Prompter:
    """Each text is encoded once, each frame's first layers run once, and pairs go in batches."""

    def __init__(self, network: Network, tokenizer: Tokenizer) -> None:
        self.network, self.tokenizer = network, tokenizer
        height, width = network.blueprint.size
        self.size = (height, width)

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    @property
    def pairs_per_batch(self) -> int:
        budget = PIXELS_PER_BATCH.get(self.device.type, PIXELS_PER_BATCH["cuda"])
        return max(1, budget // (self.size[0] * self.size[1]))

    def save(self, folder: Path) -> None:
        blueprint = self.network.blueprint
        facts = {"clip": isinstance(blueprint, ClipConfig), "blueprint": asdict(blueprint)}
        weights = {k: v.cpu().contiguous() for k, v in self.network.state_dict().items()}
        save_file(weights, folder / NETWORK_FILE, {"surg": json.dumps(facts, sort_keys=True)})
        self.tokenizer.save(str(folder / TOKENIZER_FILE), pretty=False)

    @classmethod
    def load(cls, network_file: Path, tokenizer_file: Path, device: torch.device) -> "Prompter":
        with safe_open(network_file, "pt") as file:
            facts = json.loads(file.metadata()["surg"])
        kind = ClipConfig if facts["clip"] else FusedConfig
        with torch.random.fork_rng([]):  # loading must not move the caller's random state
            network = build_network(kind(**facts["blueprint"]))
        network.load_state_dict(load_file(network_file))
        return cls(network.to(device).eval(), Tokenizer.from_file(str(tokenizer_file)))

    @_exactly()
    def read(self, texts: Sequence[str]) -> Parts:
        tokens, real = tokenise(self.tokenizer, texts)
        return self.network.read(tokens.to(self.device), real.to(self.device))

    @_exactly()
    def look(self, images: Tensor) -> Parts:
        return self.network.look(images.to(self.device))

    @_exactly()
    def ask(self, seen: Parts, text: Parts, frames: Tensor, prompts: Tensor) -> PromptOutput:
        """Answers on the CPU for rows of `seen` and of `text`, whose indices broadcast.

        Masks are float16, as they are cached, so that live and cached answers agree.
        """
        frames, prompts = torch.broadcast_tensors(frames, prompts)
        pairs = torch.stack([frames.flatten(), prompts.flatten()]).to(self.device)
        batches = [
            self.network.answer(select(seen, some_frames), select(text, some_prompts))
            for some_frames, some_prompts in pairs.split(self.pairs_per_batch, 1)
        ]
        mask, existence, trust = (torch.cat(parts) for parts in zip(*batches, strict=True))
        answer = PromptOutput(mask.half(), existence, trust)
        if not all(part.isfinite().all() for part in answer):
            raise FloatingPointError("The model's output is not a number.")
        return answer.each(lambda part: part.cpu().unflatten(0, frames.shape))

    def ask_all(self, seen: Parts, text: Parts) -> PromptOutput:
        """Frames × prompts."""
        frames, prompts = (torch.arange(len(next(iter(parts.values())))) for parts in (seen, text))
        return self.ask(seen, text, frames[:, None], prompts)
