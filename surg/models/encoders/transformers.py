"""Any transformers vision model as an encoder, or the vision tower of a model such as CLIP."""

import copy
import inspect
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from ..cpu_ops import use_onednn_linear_layers
from ..network import Encoder, EncoderSpec, upsample
from .probing import choose_maps, first_working_spec, nearest_multiple

REQUIREMENTS = ("transformers",)
MAX_PREFIX_TOKENS = 16  # class and register tokens; with more, the last ones may not be patches
DEFAULT_PROBE_SIDE = 224
# These describe a checkpoint or its classifier, not the encoder.
IGNORED_CONFIG_KEYS = (
    *("_name_or_path", "architectures", "dtype", "transformers_version"),
    *("id2label", "label2id", "out_features", "out_indices"),
)
# A backbone class adds these layer norms, which no classification checkpoint has.
OUTPUT_NORMS = "hidden_states_norms."


class TransformersEncoder(Encoder):
    """A transformers model, built from the config in its spec, so that it needs no hub.

    Its options are the `config`; the `mean` and `std` of its colours; `auto_class`, which is
    `AutoBackbone` or `AutoModel`; the indices of the `maps` to use; `resize`, the size that frames
    must have; and the names of the `unused` weights, such as a pooler's.
    """

    def __init__(self, spec: EncoderSpec, weights_file: Path | None = None) -> None:
        import transformers  # takes seconds, and a decoder on stored features does not need it

        super().__init__(spec)
        options = spec.options or {}
        self._resize = options["resize"]
        self._indices = options["maps"]  # None gives all of them
        self._is_backbone = options["auto_class"] == "AutoBackbone"
        unused = options.get("unused", [])

        config = _build_config(options["config"])
        if self._is_backbone:
            stages = [name for name in config.stage_names if name != "stem"]
            config.out_features = [stages[index] for index in self._indices or range(len(stages))]
        with _quiet_transformers():
            if weights_file is None:
                auto_class = getattr(transformers, options["auto_class"])
                self.network = auto_class.from_config(config, dtype=torch.float32)
            else:
                self.network = _load_network(config, self._is_backbone, weights_file, unused)
        for name, weight in self.network.named_parameters():
            weight.requires_grad_(name not in unused)
        self._arguments = set(inspect.signature(self.network.forward).parameters)
        self.set_normalisation(options["mean"], options["std"])
        use_onednn_linear_layers(self)

    def extract(self, pixels: Tensor) -> list[Tensor]:
        if list(pixels.shape[2:]) != self._resize:
            pixels = upsample(pixels, self._resize)
        arguments: dict[str, Any] = {"pixel_values": pixels, "return_dict": True}
        if "interpolate_pos_encoding" in self._arguments:
            arguments["interpolate_pos_encoding"] = True
        if self._is_backbone:
            return list(self.network(**arguments).feature_maps)

        if "noise" in self._arguments:  # MAE sorts its patches by this, and by default at random
            rows, columns = self._patch_grid()
            order = torch.arange(rows * columns, device=pixels.device)
            arguments["noise"] = order.float().expand(pixels.shape[0], -1)
        output = self.network(**arguments, output_hidden_states=True)
        states = list(output.hidden_states)
        if states[-1].ndim == 3:
            # These start with the embeddings, and may end before the final layer norm.
            states = [*states[1:-1], output.last_hidden_state]
        return [self._as_map(states[index]) for index in self._indices or range(len(states))]

    def _patch_grid(self) -> tuple[int, int]:
        patch_size = self.network.config.patch_size
        return self._resize[0] // patch_size, self._resize[1] // patch_size

    def _as_map(self, state: Tensor) -> Tensor:
        """Return a hidden state as batch × channels × height × width."""
        if state.ndim == 4:
            config = self.network.config
            is_plain = isinstance(getattr(config, "patch_size", None), int)
            channels_last = is_plain and state.shape[1:3] == self._patch_grid()
            return state.permute(0, 3, 1, 2) if channels_last else state
        rows, columns = self._patch_grid()
        prefix_count = state.shape[1] - rows * columns
        if not 0 <= prefix_count <= MAX_PREFIX_TOKENS:
            raise ValueError("its tokens are not a grid of patches")
        return state[:, prefix_count:].unflatten(1, (rows, columns)).permute(0, 3, 1, 2)

    @classmethod
    def complete_spec(cls, spec: EncoderSpec, *, dilate: bool) -> EncoderSpec:
        """Return the spec with the first options under which the model runs at its size.

        The spec's options must hold the checkpoint's `config`, `mean` and `std`. No transformers
        model is dilated. If no options work, this raises the model's last error.
        """
        options = spec.options or {}
        config = _vision_config(options["config"])
        # Named by its type, since a folder's path must not end up in the stored weights.
        spec = replace(spec, name=config["model_type"], options=options | {"config": config})
        spec = first_working_spec(cls, spec, _candidate_options(spec))
        return replace(spec, options=(spec.options or {}) | {"unused": _unused_weights(spec)})


def _build_config(values: dict[str, Any]) -> Any:
    from transformers import CONFIG_MAPPING

    if values["model_type"] not in CONFIG_MAPPING:
        raise ValueError(f"transformers has no model of the type '{values['model_type']}'")
    return CONFIG_MAPPING[values["model_type"]].from_dict(copy.deepcopy(values))


def _vision_config(values: dict[str, Any]) -> dict[str, Any]:
    """Return the config of the model's vision tower, or its own, with all defaults filled in."""
    with _quiet_transformers():
        config = _build_config(values)
    config = getattr(config, "vision_config", config)
    complete = json.loads(config.to_json_string(use_diff=False))
    if "mask_ratio" in complete:  # MAE would drop most patches
        complete["mask_ratio"] = 0.0
    return {key: value for key, value in complete.items() if key not in IGNORED_CONFIG_KEYS}


def _candidate_options(spec: EncoderSpec) -> Iterator[dict[str, Any]]:
    """Yield the options that may suit this model, best first."""
    from transformers import MODEL_FOR_BACKBONE_MAPPING

    options = spec.options or {}
    config = _build_config(options["config"])
    auto_class = "AutoBackbone" if type(config) in MODEL_FOR_BACKBONE_MAPPING else "AutoModel"
    side = getattr(config, "image_size", None) or DEFAULT_PROBE_SIDE
    pretraining_size = [side, side] if isinstance(side, int) else list(side)
    options = options | {"auto_class": auto_class, "maps": None, "resize": pretraining_size}
    with torch.device("meta"):
        encoder = TransformersEncoder(replace(spec, options=options)).eval()
        if encoder.network.main_input_name != "pixel_values":
            raise ValueError("it is not a vision model")
        maps = encoder.extract(torch.zeros(1, 3, *pretraining_size))
    strides = [round(pretraining_size[1] / feature_map.shape[3]) for feature_map in maps]
    options["maps"] = choose_maps(strides)
    yield options | {"resize": nearest_multiple(spec.size, strides[-1])}
    yield options


def _unused_weights(spec: EncoderSpec) -> list[str]:
    """Return the names of the weights on which no map depends."""
    with torch.device("meta"), torch.enable_grad():
        encoder = TransformersEncoder(spec).eval()
        maps = encoder.extract(torch.zeros(1, 3, *spec.size))
        weights = dict(encoder.network.named_parameters())
        total = torch.stack([feature_map.sum() for feature_map in maps]).sum()
        gradients = torch.autograd.grad(total, list(weights.values()), allow_unused=True)
    return [name for name, gradient in zip(weights, gradients, strict=True) if gradient is None]


def _load_network(config: Any, is_backbone: bool, weights_file: Path, unused: list[str]) -> Any:
    """Build the network with these weights.

    Raises:
        ValueError: The file lacks a weight, which transformers itself would leave random.
    """
    from transformers import MODEL_FOR_BACKBONE_MAPPING, MODEL_MAPPING

    if weights_file.suffix == ".bin":
        weights = torch.load(weights_file, map_location="cpu", weights_only=True)
    else:
        weights = load_file(weights_file)
    network_class: Any = (MODEL_FOR_BACKBONE_MAPPING if is_backbone else MODEL_MAPPING)[
        type(config)
    ]
    network, report = network_class.from_pretrained(
        None,
        config=config,
        state_dict=weights,
        dtype=torch.float32,
        ignore_mismatched_sizes=True,  # so that they are reported by name
        output_loading_info=True,
    )
    not_loaded = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    needed = sorted(name for name in not_loaded - set(unused) if OUTPUT_NORMS not in name)
    if needed:
        raise ValueError(f"{len(needed)} are missing or have another shape, such as {needed[0]}")
    return network.train()


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Hide transformers' progress bar, and its report on the classifier's weights that we drop."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    had_progress_bar = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bar:
            logging.enable_progress_bar()


ENCODER = TransformersEncoder
