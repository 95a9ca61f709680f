"""The model that a training starts from: pretrained encoders, or tiny random ones."""

import json
import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file

from surg.errors import UserError
from surg.models.weights import fetch_pretrained
from surg.rosis.encoders import TextEncoder
from surg.rosis.model.blueprint import ClipConfig, NetworkConfig
from surg.rosis.model.network import Network
from surg.rosis.model.prompter import Prompter, build_network
from surg.rosis.model.text import MOST_TOKENS
from surg.rosis.vocabulary import make_tokenizer
from surg.settings import ExternalInput

TINY: dict[str, Any] = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
}


def new_prompter(
    blueprint: NetworkConfig,
    swin: ExternalInput | None,
    encoder: TextEncoder | None,
    texts: Iterable[str],
) -> Prompter:
    """An untrained model, on the pretrained encoders if any are named."""
    tokenizer, is_clip = make_tokenizer(encoder, texts), isinstance(blueprint, ClipConfig)
    if encoder is None:
        config = _tiny_config(tokenizer.get_vocab_size(), blueprint)
    else:
        encoder.check_unchanged()
        config = json.loads(encoder.path(1).read_bytes())
        config.pop("_name_or_path", None)
    network = build_network(replace(blueprint, config=config))
    if encoder is not None:
        _load_transformer(network.text_encoder, encoder)
        if is_clip:
            _load_transformer(network.image_encoder, encoder)
    if swin is not None:
        _load_swin(network, swin)
    return Prompter(network, tokenizer)


def _tiny_config(vocabulary_size: int, blueprint: NetworkConfig) -> dict[str, Any]:
    text = TINY | {"vocab_size": vocabulary_size, "max_position_embeddings": MOST_TOKENS}
    if isinstance(blueprint, ClipConfig):
        ends = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
        vision = TINY | {"num_hidden_layers": 3, "patch_size": 8, "image_size": 64}
        return {"text_config": text | ends, "vision_config": vision}
    return text | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def _load_transformer(module: Any, encoder: TextEncoder) -> None:
    from transformers.utils import logging

    # It would list the pretraining heads that it leaves out. What is missing is checked below.
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    loaded, report = type(module).from_pretrained(
        encoder.path(0).parent,
        config=module.config,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    wanted = module.state_dict()
    unfit = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    _refuse_missing(encoder, sorted(unfit & wanted.keys()))
    module.load_state_dict({name: loaded.state_dict()[name] for name in wanted})


def _load_swin(network: Network, source: ExternalInput) -> None:
    from timm.models.swin_transformer import checkpoint_filter_fn

    swin = network.image_encoder
    try:
        with warnings.catch_warnings(action="ignore"):  # about timm's own indexing
            weights = checkpoint_filter_fn(load_file(fetch_pretrained(source)), swin)
        _refuse_missing(source, swin.load_state_dict(weights, strict=False).missing_keys)
    except (RuntimeError, AttributeError, AssertionError, SafetensorError) as error:
        cause = str(error).rpartition("\n")[2].strip()  # torch lists every weight that differs
        raise UserError(
            f"model.weights: '{source.location}' is not for this Swin "
            f"({cause}). Set model.swin to match."
        ) from error


def _refuse_missing(source: ExternalInput, missing: list[str]) -> None:
    if missing:
        raise UserError(
            f"'{source.location}' lacks {len(missing)} of the encoder's weights, such as "
            f"{missing[0]}. Give the weights of the same architecture."
        )
