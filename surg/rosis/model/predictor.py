"""Building, saving and loading a network with its tokenizer, and running it on many prompts."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Self

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from torch import Tensor

from ...models.cpu_ops import use_onednn_linear_layers
from .config import NetworkConfig, SwinBertConfig, TpsisConfig
from .cpu_tuning import inference_batch_size
from .network import Features, PromptedNetwork, PromptOutput, concatenate_outputs
from .text import tokenise_batch

NETWORK_FILE = "network.safetensors"
TOKENIZER_FILE = "tokenizer.json"


def build_network(config: NetworkConfig) -> PromptedNetwork:
    """Return a network with random weights."""
    network: PromptedNetwork
    # timm and transformers take seconds to import, and combining cached outputs needs neither.
    if isinstance(config, TpsisConfig):
        from .tpsis import TpsisNetwork

        network = TpsisNetwork(config)
    else:
        from .swin_bert import SwinBertNetwork

        network = SwinBertNetwork(config)
    use_onednn_linear_layers(network)
    return network


@contextmanager
def _float32_inference() -> Iterator[None]:
    """Turn off gradients and TF32, so that a GPU's outputs agree with a CPU's."""
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


class PromptPredictor:
    """A network and its tokenizer.

    Encode the texts and the frames once, and then predict any of their pairs, in batches.
    """

    def __init__(self, network: PromptedNetwork, tokenizer: Tokenizer) -> None:
        self.network = network
        self.tokenizer = tokenizer
        height, width = network.config.size  # a list, if it came from JSON
        self.size = (height, width)

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    @property
    def batch_size(self) -> int:
        return inference_batch_size(self.device, self.size)

    def save(self, folder: Path) -> None:
        """Write the weights, with the network's config as their metadata, and the tokenizer."""
        config = self.network.config
        metadata = {"clip": isinstance(config, TpsisConfig), "blueprint": asdict(config)}
        weights = {
            name: tensor.cpu().contiguous() for name, tensor in self.network.state_dict().items()
        }
        save_file(weights, folder / NETWORK_FILE, {"surg": json.dumps(metadata, sort_keys=True)})
        self.tokenizer.save(str(folder / TOKENIZER_FILE), pretty=False)

    @classmethod
    def load(cls, network_file: Path, tokenizer_file: Path, device: torch.device) -> Self:
        """Load the files that `save` wrote, in eval mode."""
        with safe_open(network_file, "pt") as file:
            metadata = json.loads(file.metadata()["surg"])
        config_class = TpsisConfig if metadata["clip"] else SwinBertConfig
        with torch.random.fork_rng([]):  # loading must not change the caller's random state
            network = build_network(config_class(**metadata["blueprint"]))
        network.load_state_dict(load_file(network_file))
        return cls(network.to(device).eval(), Tokenizer.from_file(str(tokenizer_file)))

    @_float32_inference()
    def encode_text(self, texts: Sequence[str]) -> Features:
        token_ids, token_mask = tokenise_batch(self.tokenizer, texts)
        return self.network.encode_text(token_ids.to(self.device), token_mask.to(self.device))

    @_float32_inference()
    def encode_images(self, images: Tensor) -> Features:
        """Encode uint8 frames that have the network's size: B × H × W × 3."""
        return self.network.encode_images(images.to(self.device))

    @_float32_inference()
    def predict_pairs(
        self, image_features: Features, text_features: Features, frames: Tensor, prompts: Tensor
    ) -> PromptOutput:
        """Return the outputs of the given (frame, prompt) pairs, on the CPU.

        `frames` and `prompts` index the features' rows, and broadcast to the output's leading
        dimensions. Masks are float16, as in the cache, so that live and cached outputs agree.
        """
        frames, prompts = torch.broadcast_tensors(frames, prompts)
        pairs = torch.stack([frames.flatten(), prompts.flatten()]).to(self.device)  # 2 × pairs
        batches = []
        for batch_frames, batch_prompts in pairs.split(self.batch_size, 1):
            batch_images = _select_rows(image_features, batch_frames)
            batch_texts = _select_rows(text_features, batch_prompts)
            batches.append(self.network.decode(batch_images, batch_texts))
        output = concatenate_outputs(batches)
        output = output._replace(mask=output.mask.half())
        if not all(logits.isfinite().all() for logits in output):
            raise FloatingPointError("The model's output is not a number.")
        return output.map(lambda logits: logits.cpu().unflatten(0, frames.shape))

    def predict_all_pairs(self, image_features: Features, text_features: Features) -> PromptOutput:
        """Return the outputs of every frame with every prompt: frames × prompts × …."""
        frames = torch.arange(_row_count(image_features))
        prompts = torch.arange(_row_count(text_features))
        return self.predict_pairs(image_features, text_features, frames[:, None], prompts)


def _select_rows(features: Features, rows: Tensor) -> Features:
    return {name: tensor[rows] for name, tensor in features.items()}


def _row_count(features: Features) -> int:
    return len(next(iter(features.values())))
