"""Building the model that training starts from, with pretrained encoders or tiny random ones."""

import json
import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file

from surg.errors import UserError
from surg.models.weights import fetch_pretrained
from surg.rosis.encoders import TextEncoderFiles
from surg.rosis.model.config import NetworkConfig, TpsisConfig
from surg.rosis.model.predictor import PromptPredictor, build_network
from surg.rosis.model.text import MAX_TOKENS
from surg.rosis.tokenizer import build_tokenizer
from surg.settings import ExternalInput

TINY_TRANSFORMER: dict[str, Any] = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
}


def initial_predictor(
    config: NetworkConfig,
    swin_weights: ExternalInput | None,
    text_encoder: TextEncoderFiles | None,
    vocabulary_texts: Iterable[str],
) -> PromptPredictor:
    """Return an untrained model, with the pretrained weights of any encoders that are given.

    Without `text_encoder`, a tiny random one is built, with the words of `vocabulary_texts`.
    """
    tokenizer = build_tokenizer(text_encoder, vocabulary_texts)
    is_clip = isinstance(config, TpsisConfig)
    if text_encoder is None:
        encoder_config = _tiny_encoder_config(tokenizer.get_vocab_size(), is_clip)
    else:
        text_encoder.check_unchanged()
        encoder_config = json.loads(text_encoder.config_path().read_bytes())
        encoder_config.pop("_name_or_path", None)  # saved weights must not depend on a path

    network = build_network(replace(config, config=encoder_config))
    if text_encoder is not None:
        _load_transformers_weights(network.text_encoder, text_encoder)
        if is_clip:  # its files hold the image encoder too
            _load_transformers_weights(network.image_encoder, text_encoder)
    if swin_weights is not None:
        _load_swin_weights(network.image_encoder, swin_weights)
    return PromptPredictor(network, tokenizer)


def _tiny_encoder_config(vocabulary_size: int, is_clip: bool) -> dict[str, Any]:
    """Return transformers' config for a tiny CLIP or BERT."""
    text = TINY_TRANSFORMER | {"vocab_size": vocabulary_size, "max_position_embeddings": MAX_TOKENS}
    if is_clip:
        special_ids = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
        vision = TINY_TRANSFORMER | {"num_hidden_layers": 3, "patch_size": 8, "image_size": 64}
        return {"text_config": text | special_ids, "vision_config": vision}
    return text | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def _load_transformers_weights(module: Any, files: TextEncoderFiles) -> None:
    from transformers.utils import logging

    # transformers would list the unused pretraining heads. Missing weights are checked below.
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    pretrained, loading_info = type(module).from_pretrained(
        files.weights_path().parent,
        config=module.config,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    needed = module.state_dict().keys()
    mismatched = {key for key, *_ in loading_info["mismatched_keys"]}
    not_loaded = mismatched | set(loading_info["missing_keys"])
    _check_none_missing(files, sorted(not_loaded & needed))
    weights = pretrained.state_dict()
    module.load_state_dict({name: weights[name] for name in needed})


def _load_swin_weights(swin: Any, source: ExternalInput) -> None:
    from timm.models.swin_transformer import checkpoint_filter_fn

    try:
        with warnings.catch_warnings(action="ignore"):  # torch warns about timm's indexing
            weights = checkpoint_filter_fn(load_file(fetch_pretrained(source)), swin)
        missing = swin.load_state_dict(weights, strict=False).missing_keys
    except (RuntimeError, AttributeError, AssertionError, SafetensorError) as error:
        last_line = str(error).rpartition("\n")[2].strip()  # torch lists every weight that differs
        raise UserError(
            f"model.weights: '{source.location}' is not for this Swin "
            f"({last_line}). Set model.swin to match."
        ) from error
    _check_none_missing(source, missing)


def _check_none_missing(source: ExternalInput, missing: list[str]) -> None:
    if missing:
        raise UserError(
            f"'{source.location}' lacks {len(missing)} of the encoder's weights, such as "
            f"{missing[0]}. Give the weights of the same architecture."
        )
